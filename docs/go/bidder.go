package main

import (
	"os"
	"sync"
	"sync/atomic"
)

// An Auction's keys are the fields' whole names, such as "device.os" or "hour(ts)".
type Auction struct {
	Features   map[string]any
	Candidates []map[string]any
}

// A Snapshot says which model gave some scores.
type Snapshot struct {
	Model   string  `json:"model"`
	Version int64   `json:"version"`
	Created float64 `json:"created"`
}

// Scores has a number for each candidate in each output, such as "ctr". "cvr" is NaN while it is not fit to bid on.
type Scores struct {
	Snapshot Snapshot
	Outputs  map[string][]float32
}

// A Bidder scores auctions with the last good file that it found at a path. Share one among all goroutines.
type Bidder struct {
	path       string
	current    atomic.Pointer[loaded]
	refreshing sync.Mutex
}

type loaded struct {
	*model
	file  os.FileInfo
	inUse sync.RWMutex
}

// NewBidder loads the first file. ONNX Runtime's environment must be initialised.
func NewBidder(path string) (*Bidder, error) {
	b := &Bidder{path: path}
	if err := b.Refresh(); err != nil {
		return nil, err
	}
	return b, nil
}

// Score never waits for a file to load.
func (b *Bidder) Score(auction Auction) (Scores, error) {
	for {
		if l := b.current.Load(); l.inUse.TryRLock() { // fails only if that model has just been replaced
			defer l.inUse.RUnlock()
			return l.score(auction)
		}
	}
}

// Refresh loads the file if it has changed. If the file is bad, the old model stays.
func (b *Bidder) Refresh() error {
	b.refreshing.Lock()
	defer b.refreshing.Unlock()
	file, err := os.Stat(b.path)
	if err != nil {
		return err
	}
	old := b.current.Load()
	if old != nil && os.SameFile(old.file, file) && old.file.ModTime().Equal(file.ModTime()) {
		return nil
	}
	fresh, err := loadModel(b.path)
	if err != nil {
		return err
	}
	b.current.Store(&loaded{model: fresh, file: file})
	if old == nil {
		return nil
	}
	old.inUse.Lock() // waits for its last auctions, and is never released
	return old.session.Destroy()
}
