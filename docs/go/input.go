package main

import (
	"strings"

	ort "github.com/yalue/onnxruntime_go"
)

// An input is one of the graph's: a side's categories, numbers or lists.
type input struct {
	name   string
	fields []field
}

func (in input) isContext() bool { return strings.HasPrefix(in.name, "context") }

// encode gives a tensor, which the caller destroys.
func (in input) encode(auction Auction) (ort.Value, error) {
	rows, shape := auction.Candidates, ort.NewShape(int64(len(auction.Candidates)), int64(len(in.fields)))
	if in.isContext() {
		rows, shape = []map[string]any{auction.Features}, shape[1:]
	}
	switch {
	case strings.HasSuffix(in.name, "_numbers"):
		numbers, err := cellsOf(rows, auction.Features, in.fields, field.number)
		if err != nil {
			return nil, err
		}
		return ort.NewTensor(shape, numbers)
	case strings.HasSuffix(in.name, "_lists"):
		lists, err := cellsOf(rows, auction.Features, in.fields, field.members)
		if err != nil {
			return nil, err
		}
		length := 0
		for _, list := range lists {
			length = max(length, len(list))
		}
		padded := make([]int64, len(lists)*length)
		for i, list := range lists {
			copy(padded[i*length:], list)
		}
		return ort.NewTensor(append(shape, int64(length)), padded)
	default:
		keys, err := cellsOf(rows, auction.Features, in.fields, field.key)
		if err != nil {
			return nil, err
		}
		return ort.NewTensor(shape, keys)
	}
}

func cellsOf[T any](rows []map[string]any, context map[string]any, fields []field, cellOf func(field, any) (T, error)) ([]T, error) {
	cells := make([]T, 0, len(rows)*len(fields))
	for _, row := range rows {
		for _, f := range fields {
			value, isOwn := row[f.name] // a candidate's value replaces the context's, even if it is nil
			if !isOwn {
				value = context[f.name]
			}
			cell, err := cellOf(f, value)
			if err != nil {
				return nil, err
			}
			cells = append(cells, cell)
		}
	}
	return cells, nil
}
