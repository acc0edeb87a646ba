package main

import (
	"encoding/json"
	"fmt"
	"strings"

	ort "github.com/yalue/onnxruntime_go"
)

// A model is one exported file, which has passed its test vectors. Any number of goroutines may score with it.
type model struct {
	session       *ort.DynamicAdvancedSession
	inputs        []input
	outputs       []string
	contextFields map[string]bool
	snapshot      Snapshot
}

func loadModel(path string) (*model, error) {
	options, err := ort.NewSessionOptions()
	if err != nil {
		return nil, err
	}
	defer options.Destroy()
	if err := options.SetIntraOpNumThreads(1); err != nil {
		return nil, err
	}
	// The binding needs the names before it opens a session. If another file with other names
	// arrives between the two reads, the check fails.
	inputs, outputs, err := ort.GetInputOutputInfoWithOptions(path, options)
	if err != nil {
		return nil, err
	}
	m := &model{outputs: namesOf(outputs), contextFields: map[string]bool{}}
	if m.session, err = ort.NewDynamicAdvancedSession(path, namesOf(inputs), m.outputs, options); err != nil {
		return nil, err
	}
	if err := m.prepare(namesOf(inputs)); err != nil {
		m.session.Destroy()
		return nil, err
	}
	return m, nil
}

func namesOf(infos []ort.InputOutputInfo) (names []string) {
	for _, info := range infos {
		names = append(names, info.Name)
	}
	return names
}

// prepare reads the metadata, and checks the model against the vectors in it.
func (m *model) prepare(inputs []string) error {
	metadata, err := m.session.GetModelMetadata()
	if err != nil {
		return err
	}
	defer metadata.Destroy()
	read := func(key string, into any) {
		var text string
		if err == nil {
			text, _, err = metadata.LookupCustomMetadataMap(key)
		}
		if err == nil && decode(text, into) != nil {
			err = fmt.Errorf("the metadata has no valid %s", key)
		}
	}
	var spelling int
	var tests vectors
	read("model", &m.snapshot.Model)
	read("version", &m.snapshot.Version)
	read("created", &m.snapshot.Created)
	read("spelling", &spelling)
	read("vectors", &tests)
	for _, name := range inputs {
		var names []string
		read(strings.TrimSuffix(name, "s")+"_fields", &names)
		in := input{name: name}
		for _, each := range names {
			in.fields = append(in.fields, newField(each, spelling))
			m.contextFields[each] = in.isContext()
		}
		m.inputs = append(m.inputs, in)
	}
	if err != nil {
		return err
	}
	if spelling > 3 {
		return fmt.Errorf("spelling %d is newer than this bidder", spelling)
	}
	return m.check(tests, spelling)
}

func (m *model) score(auction Auction) (Scores, error) {
	for _, candidate := range auction.Candidates {
		for name := range candidate {
			if m.contextFields[name] {
				return Scores{}, fmt.Errorf("a candidate has %s, which is not among --candidate-fields", name)
			}
		}
	}
	scores := Scores{m.snapshot, map[string][]float32{}}
	var inputs, outputs []ort.Value
	for _, in := range m.inputs {
		tensor, err := in.encode(auction)
		if err != nil {
			return Scores{}, err
		}
		defer tensor.Destroy()
		inputs = append(inputs, tensor)
	}
	for _, name := range m.outputs {
		tensor, err := ort.NewEmptyTensor[float32](ort.NewShape(int64(len(auction.Candidates))))
		if err != nil {
			return Scores{}, err
		}
		defer tensor.Destroy()
		outputs = append(outputs, tensor)
		scores.Outputs[name] = tensor.GetData() // Go's own memory, which outlives the tensor
	}
	if err := m.session.Run(inputs, outputs); err != nil {
		return Scores{}, err
	}
	return scores, nil
}

// decode keeps the digits of numbers, where json.Unmarshal would round long IDs and keys.
func decode(text string, into any) error {
	decoder := json.NewDecoder(strings.NewReader(text))
	decoder.UseNumber()
	return decoder.Decode(into)
}
