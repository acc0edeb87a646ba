// Bidder answers auctions, one JSON object a line, on several goroutines. Each answer has its auction's "id".
package main

import (
	"bufio"
	"encoding/json"
	"log"
	"math"
	"os"
	"sync"
	"time"

	ort "github.com/yalue/onnxruntime_go"
)

func main() {
	if len(os.Args) != 3 {
		log.Fatal("usage: bidder LIBONNXRUNTIME MODEL")
	}
	ort.SetSharedLibraryPath(os.Args[1])
	if err := ort.InitializeEnvironment(); err != nil {
		log.Fatal(err)
	}
	bidder, err := NewBidder(os.Args[2])
	if err != nil {
		log.Fatal(err)
	}
	go func() {
		for range time.Tick(250 * time.Millisecond) {
			if err := bidder.Refresh(); err != nil {
				log.Print("The old model stays: ", err)
			}
		}
	}()

	lines, out := make(chan string), log.New(os.Stdout, "", 0) // a logger keeps lines whole
	var workers sync.WaitGroup
	for range 8 {
		workers.Add(1)
		go func() {
			defer workers.Done()
			for line := range lines {
				text, _ := json.Marshal(answer(bidder, line))
				out.Printf("%s", text)
			}
		}()
	}
	scanner := bufio.NewScanner(os.Stdin)
	scanner.Buffer(nil, math.MaxInt)
	for scanner.Scan() {
		lines <- scanner.Text()
	}
	close(lines)
	workers.Wait()
}

func answer(bidder *Bidder, line string) map[string]any {
	var request struct {
		ID any
		Auction
	}
	if err := decode(line, &request); err != nil {
		return map[string]any{"id": request.ID, "error": err.Error()}
	}
	scores, err := bidder.Score(request.Auction)
	if err != nil {
		return map[string]any{"id": request.ID, "error": err.Error()}
	}
	answer := map[string]any{"id": request.ID, "snapshot": scores.Snapshot}
	for name, own := range scores.Outputs {
		if len(own) > 0 && math.IsNaN(float64(own[0])) {
			own = nil
		}
		answer[name] = own
	}
	return answer
}
