module bidder

go 1.23.0

require (
	github.com/cespare/xxhash/v2 v2.3.0
	github.com/yalue/onnxruntime_go v1.38.0
	golang.org/x/text v0.28.0
)
