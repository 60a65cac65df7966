package main

import (
	"bytes"
	"context"
	"fmt"
	"net/http"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/kvregistry/kvregistry/engine"
)

// lookups encodes one request for many engines.
func (r *registry) lookups(engines []int) []byte {
	var wanted engine.LookupRequests
	for _, i := range engines {
		wanted.Lookups = append(wanted.Lookups, engine.LookupRequest{Name: boot{engine: i}.name()})
	}
	return request(http.MethodPost, namespacePath+"/lookups?lean=true", r.secret, encode(wanted))
}

// splitLookups cuts a reply into its results, with nil for each refusal. Parsing it would cost more than the server does.
func splitLookups(body []byte, want int) (results [][]byte, err error) {
	// Only a result has these before a quote. A found engine's workers are skipped, as they are long.
	found, refused := []byte(`{"engine":{`), []byte(`{"error":{`)
	rest, whole := bytes.CutSuffix(bytes.TrimPrefix(body, []byte(`{"lookups":[`)), []byte("]}\n"))
	for whole && len(rest) > 0 {
		isFound, least := bytes.HasPrefix(rest, found), 1
		if isFound {
			least = min(engineWorkers*(workerBytes-3), len(rest))
		}
		end := len(rest)
		if i := bytes.Index(rest[least:], found); i >= 0 {
			end = least + i
		}
		if i := bytes.Index(rest[least:end], refused); i >= 0 {
			end = least + i
		}
		results = append(results, nil)
		if isFound {
			results[len(results)-1] = rest[:end]
		}
		rest = rest[end:]
	}
	if len(results) != want {
		return nil, fmt.Errorf("wrong answer: want %d results, got %d: %.200s", want, len(results), body)
	}
	return results, nil
}

// key is where a baseline keeps all of an engine's workers.
func (b boot) key() []byte { return []byte("/engines/" + b.name()) }

// fetchRanges reads engines in one linearizable transaction, with nil for each that etcd lacks.
func fetchRanges(ctx context.Context, kv pb.KVClient, engines []int) ([][]byte, error) {
	var txn pb.TxnRequest
	for _, i := range engines {
		get := &pb.RangeRequest{Key: boot{engine: i}.key()}
		txn.Success = append(txn.Success, &pb.RequestOp{Request: &pb.RequestOp_RequestRange{RequestRange: get}})
	}
	got, err := kv.Txn(ctx, &txn)
	values := make([][]byte, len(engines))
	for i, r := range got.GetResponses() {
		for _, found := range r.GetResponseRange().Kvs {
			values[i] = found.Value
		}
	}
	return values, err
}
