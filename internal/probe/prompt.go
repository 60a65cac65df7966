package probe

import (
	"math/rand/v2"
	"strings"
)

const (
	// spareWords is more than enough to make a prompt unlike any other, from its first block on.
	spareWords = 16
	// maxBlock keeps a prompt tiny where a hybrid model's blocks are huge. Its connectors move part of a block too.
	maxBlock = 256
)

// words are one token each in common vocabularies.
var words = strings.Fields(`air book car day door eye fire game hand home land life light line man name
	night part place rain road room sea ship side star time town tree water way world`)

// completion is the prompt of one probe.
type completion string

// newCompletion returns a prompt that no cache has. It fills a block, since some connectors move only whole ones.
func newCompletion(blockSize int) completion {
	prompt := make([]string, min(blockSize, maxBlock)+spareWords)
	for i := range prompt {
		prompt[i] = words[rand.IntN(len(words))]
	}
	return completion(strings.Join(prompt, " "))
}

// of returns the request's body. The first token may come from the prefill, so only the second shows that the decoder works.
func (c completion) of(model string) object {
	return object{"model": model, "prompt": string(c), "max_tokens": 2, "temperature": 0, "ignore_eos": true}
}
