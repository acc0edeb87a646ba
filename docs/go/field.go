package main

import (
	"encoding/json"
	"fmt"
	"math"
	"regexp"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/cespare/xxhash/v2"
	"golang.org/x/text/unicode/norm"
)

const spaces = "\t\n\v\f\r \u00a0\u2000\u2001\u2002\u2003\u2004\u2005\u2006\u2007\u2008\u2009\u200a\u200b\u202f\u205f\u3000\ufeff"

var (
	decimalComma = regexp.MustCompile(`^-?[0-9]+,[0-9]+$`)
	oneZero      = regexp.MustCompile(`^-?[0-9]+\.0$`)
	zeros        = regexp.MustCompile(`^-?[0-9]+\.0+$`)
)

// A field turns its raw values into what the graph takes.
type field struct {
	name     string
	seed     uint64
	spelling int
}

func newField(name string, spelling int) field {
	return field{name, xxhash.Sum64String(name), spelling}
}

func (f field) key(value any) (int64, error) {
	text, ok := textOf(value)
	if !ok {
		return 0, fmt.Errorf("%s takes a text, a finite number or a boolean", f.name)
	}
	var hash xxhash.Digest
	hash.ResetWithSeed(f.seed)
	hash.WriteString(f.spell(text))
	return int64(hash.Sum64()), nil
}

func (f field) number(value any) (float64, error) {
	switch v := value.(type) {
	case nil:
		return math.NaN(), nil
	case int:
		return float64(v), nil
	case int64:
		return float64(v), nil
	case float64:
		if !math.IsInf(v, 0) {
			return v, nil
		}
	case json.Number:
		if number, err := v.Float64(); err == nil {
			return number, nil
		}
	}
	return 0, fmt.Errorf("%s takes a finite number", f.name)
}

func (f field) members(value any) ([]int64, error) {
	switch v := value.(type) {
	case nil:
		return nil, nil
	case []string:
		return keysOf(f, v)
	case []any:
		return keysOf(f, v)
	}
	return nil, fmt.Errorf("%s takes a list", f.name)
}

func keysOf[T any](f field, members []T) (keys []int64, err error) {
	keys = make([]int64, len(members))
	for i, member := range members {
		if keys[i], err = f.key(member); err != nil {
			return nil, err
		}
	}
	return keys, nil
}

func textOf(value any) (text string, ok bool) {
	switch v := value.(type) {
	case string:
		return v, true
	case nil:
		return "", true
	case bool, int, int32, int64, uint32, uint64:
		return fmt.Sprint(v), true
	case json.Number:
		if !strings.ContainsAny(string(v), ".eE") {
			return string(v), true // a float64 would round a long ID
		}
		number, _ := v.Float64() // out of range, it is infinite
		return textOf(number)
	case float64:
		if v == math.Trunc(v) {
			return strconv.FormatFloat(v, 'f', 0, 64), !math.IsInf(v, 0)
		}
		if math.Abs(v) < 1e-4 {
			return strconv.FormatFloat(v, 'e', -1, 64), true
		}
		return strconv.FormatFloat(v, 'f', -1, 64), !math.IsNaN(v)
	}
	return "", false
}

// isPlain is true of most IDs, which then need no rule.
func isPlain(text string) bool {
	for _, c := range []byte(text) {
		if c <= ' ' || c > '~' || c == ',' || c == '.' {
			return false
		}
	}
	return len(text) > len("false")
}

func (f field) spell(text string) string {
	if isPlain(text) {
		return text
	}
	if f.spelling >= 2 {
		text = strings.Trim(text, spaces)
		if len(text) <= len("false") {
			if lower := strings.ToLower(text); lower == "true" || lower == "false" {
				return lower
			}
		}
	}
	if f.spelling >= 3 && utf8.RuneCountInString(text) <= 256 {
		if strings.Contains(text, ",") && decimalComma.MatchString(text) && !strings.HasSuffix(text, ",000") {
			text = strings.Replace(text, ",", ".", 1)
		}
		text = norm.NFC.String(text)
	}
	whole, _, hasPoint := strings.Cut(text, ".")
	if hasPoint && (f.spelling >= 2 && zeros.MatchString(text) || oneZero.MatchString(text)) {
		return whole
	}
	return text
}
