// Posts the request on its standard input to a URL in several ways, and prints "way status answer" for each.
// Then it asks a second URL to choose.
package main

import (
	"bytes"
	"compress/flate"
	"compress/gzip"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
)

var url = os.Args[1]

// With no omitempty, what is nil is written as null.
type request struct {
	Features   map[string]any   `json:"features"`
	Candidates []map[string]any `json:"candidates"`
}

type auction struct {
	request
	Values []float64 `json:"values"`
	Seed   uint64    `json:"seed"`
	Name   *string   `json:"name"`
}

func main() {
	var given request
	check(json.NewDecoder(os.Stdin).Decode(&given))
	body := must(json.Marshal(given))
	send("plain", bytes.NewReader(body), nil)
	send("again", bytes.NewReader(body), nil)
	send("chunked", io.MultiReader(bytes.NewReader(body)), nil)
	send("continue", bytes.NewReader(body), http.Header{"Expect": {"100-continue"}})

	var packed bytes.Buffer
	write(gzip.NewWriter(&packed), body)
	send("gzip", &packed, http.Header{"Content-Encoding": {"gzip"}})
	var bare bytes.Buffer
	write(must(flate.NewWriter(&bare, flate.DefaultCompression)), body)
	send("deflate", &bare, http.Header{"Content-Encoding": {"deflate"}})

	for way, value := range map[string]request{
		"nil-candidates": {Features: given.Features},
		"nil-features":   {Candidates: []map[string]any{given.Features}},
		"nil-candidate":  {Features: given.Features, Candidates: []map[string]any{nil}},
	} {
		send(way, bytes.NewReader(must(json.Marshal(value))), nil)
	}

	url = os.Args[2]
	send("choose", bytes.NewReader(must(json.Marshal(auction{request: given, Seed: 1<<64 - 1}))), nil)
}

func send(way string, body io.Reader, headers http.Header) {
	post := must(http.NewRequest(http.MethodPost, url, body))
	for name, values := range headers {
		post.Header[name] = values
	}
	response := must(http.DefaultClient.Do(post))
	defer response.Body.Close()
	fmt.Printf("%s %d %s\n", way, response.StatusCode, must(io.ReadAll(response.Body)))
}

func write(compressor io.WriteCloser, body []byte) {
	must(compressor.Write(body))
	check(compressor.Close())
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}
