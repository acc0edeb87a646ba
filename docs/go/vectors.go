package main

import (
	"encoding/json"
	"fmt"
	"math"
	"slices"

	ort "github.com/yalue/onnxruntime_go"
)

// vectors are the tests that each file carries, since a wrong key would raise no error.
type vectors struct {
	Values []struct {
		Field string
		Value any
		Key   int64
	}
	Auctions []struct {
		Auction
		Inputs  map[string]any
		Outputs map[string][]any
	}
	Tolerance float64 `json:"relative_tolerance"`
}

func (m *model) check(tests vectors, spelling int) error {
	for _, vector := range tests.Values {
		if key, err := newField(vector.Field, spelling).key(vector.Value); err != nil || key != vector.Key {
			return fmt.Errorf("the key of %#v differs from the test vectors", vector.Value)
		}
	}
	isClose := func(found float32, wanted any) bool { return isWithin(tests.Tolerance, float64(found), wanted) }
	for _, vector := range tests.Auctions {
		for _, in := range m.inputs {
			tensor, err := in.encode(vector.Auction)
			if err != nil {
				return err
			}
			defer tensor.Destroy()
			if !holds(tensor, leaves(vector.Inputs[in.name])) {
				return fmt.Errorf("the input %s differs from the test vectors", in.name)
			}
		}
		scores, err := m.score(vector.Auction)
		if err != nil {
			return err
		}
		for name, wanted := range vector.Outputs {
			if !slices.EqualFunc(scores.Outputs[name], wanted, isClose) {
				return fmt.Errorf("the output %s differs from the test vectors", name)
			}
		}
	}
	return nil
}

func holds(tensor ort.Value, cells []any) bool {
	if keys, ok := tensor.(*ort.Tensor[int64]); ok {
		return slices.EqualFunc(keys.GetData(), cells, func(key int64, cell any) bool { return fmt.Sprint(key) == fmt.Sprint(cell) })
	}
	numbers := tensor.(*ort.Tensor[float64]).GetData()
	return slices.EqualFunc(numbers, cells, func(number float64, cell any) bool { return isWithin(0, number, cell) })
}

func isWithin(share, found float64, cell any) bool {
	number, ok := cell.(json.Number)
	if !ok {
		return math.IsNaN(found)
	}
	wanted, _ := number.Float64()
	return math.Abs(found-wanted) <= share*math.Abs(wanted)
}

func leaves(node any) (all []any) {
	list, ok := node.([]any)
	if !ok {
		return []any{node}
	}
	for _, each := range list {
		all = append(all, leaves(each)...)
	}
	return all
}
