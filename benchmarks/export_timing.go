// Takes the place of docs/go/main.go for export.py. Arguments: the runtime, a model, and a JSON array of auctions.
package main

import (
	"fmt"
	"os"
	"time"

	ort "github.com/yalue/onnxruntime_go"
)

func must(err error) {
	if err != nil {
		panic(err)
	}
}

func main() {
	var auctions []Auction
	text, err := os.ReadFile(os.Args[3])
	must(err)
	must(decode(string(text), &auctions))
	started := time.Now()
	ort.SetSharedLibraryPath(os.Args[1])
	must(ort.InitializeEnvironment())
	bidder, err := NewBidder(os.Args[2])
	must(err)
	fmt.Println(time.Since(started).Seconds())
	for {
		var seconds float64
		if _, err := fmt.Scan(&seconds); err != nil {
			return
		}
		done := 0
		for started = time.Now(); time.Since(started).Seconds() < seconds; done++ {
			_, err := bidder.Score(auctions[done%len(auctions)])
			must(err)
		}
		fmt.Println(done)
	}
}
