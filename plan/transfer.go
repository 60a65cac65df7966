package plan

import (
	"cmp"
	"crypto/rand"
	"encoding/binary"
	"fmt"
	"io"

	"github.com/kvregistry/kvregistry/engine"
)

// Order says when a router sends each leg.
type Order string

// The orders.
const (
	// Sequential sends the consumer's leg once the producer has replied.
	Sequential Order = "sequential"
	// Concurrent sends both legs at once.
	Concurrent Order = "concurrent"
	// ConsumerFirst sends the producer's leg once the consumer has posted to the callback URL.
	ConsumerFirst Order = "consumer_first"
)

// Transfer is what a router must do to the two legs of one request.
type Transfer struct {
	// TransferID names the request on both engines. For SGLang it is the room, in decimal.
	TransferID string `json:"transfer_id"`
	// Order says when a router sends each leg.
	Order    Order `json:"order"`
	Producer Leg   `json:"producer"`
	Consumer Leg   `json:"consumer"`
}

// TransferOptions are a router's choices. The zero value works for every
// connector but ascend-layerwise.
type TransferOptions struct {
	// ProducerDP and ConsumerDP are local DP ranks. Nil picks one at random.
	ProducerDP, ConsumerDP *int
	// CallbackURL is where an ascend-layerwise consumer calls the router back.
	CallbackURL string
	// Rand defaults to crypto/rand. A transfer reads exactly 32 bytes: a UUID,
	// two big-endian uint32 for the DP ranks, and a uint64 for SGLang's room.
	Rand io.Reader
}

// A request is a transfer that a connector is filling in.
type request struct {
	Transfer
	producer  *engine.Summary
	connector engine.Connector
	// sizes and replica are the producer's. The replica is zero if it is workerless.
	sizes       engine.Parallel
	replica     engine.Replica
	callbackURL string
	random      [32]byte
}

// NewTransfer routes one request through two engines, also if their verdict is doubtful. Unless reading Rand
// fails, the error is an *engine.Error, the first that applies of CodeDown,
// CodeNotRoutable, CodeIncompatible and CodeInvalid. The last is for a DP rank
// that does not exist, and for an address or id that the connector needs and lacks.
func NewTransfer(producer, consumer *engine.Summary, opts TransferOptions) (Transfer, error) {
	err := cmp.Or(checkUp(Producer, producer), checkUp(Consumer, consumer), checkReady(Producer, producer), checkReady(Consumer, consumer))
	if err != nil {
		return Transfer{}, err
	}
	p := judge(&producer.Spec, &consumer.Spec)
	p.checkEngineIDs(producer, consumer)
	rules := connectorOf(p.name)
	if p.failed() || rules == nil {
		return Transfer{}, p.incompatible()
	}
	r := &request{producer: producer, connector: p.name, sizes: p.p, callbackURL: opts.CallbackURL}
	source := opts.Rand
	if source == nil {
		source = rand.Reader
	}
	if _, err := io.ReadFull(source, r.random[:]); err != nil {
		return Transfer{}, fmt.Errorf("reading random bytes for a transfer: %w", err)
	}
	producerDP, err := pickDP(Producer, producer, opts.ProducerDP, r.random[16:])
	if err != nil {
		return Transfer{}, err
	}
	consumerDP, err := pickDP(Consumer, consumer, opts.ConsumerDP, r.random[20:])
	if err != nil {
		return Transfer{}, err
	}
	r.Producer, r.Consumer = newLeg(producer, producerDP), newLeg(consumer, consumerDP)
	r.replica = replicaOf(producer, producerDP)
	if err := rules.route(r); err != nil {
		return Transfer{}, err
	}
	return r.Transfer, nil
}

func checkUp(side Side, e *engine.Summary) error {
	if e.State != engine.Down {
		return nil
	}
	err := engine.Errorf(engine.CodeDown, "the %s %s is down (%s): pick another engine", side, e.Name, e.Reason)
	err.Reason = e.Reason
	return err
}

func checkReady(side Side, e *engine.Summary) error {
	if e.State == engine.Ready {
		return nil
	}
	return engine.Errorf(engine.CodeNotRoutable, "the %s %s is %s: pick a ready engine", side, e.Name, e.State)
}

func pickDP(side Side, e *engine.Summary, chosen *int, random []byte) (int, error) {
	size := e.Parallel.WithDefaults().DP
	if chosen == nil {
		return int(binary.BigEndian.Uint32(random) % uint32(size)), nil
	}
	if *chosen < 0 || *chosen >= size {
		return 0, engine.Errorf(engine.CodeInvalid, "%s_dp is %d: %s has the local DP ranks 0 to %d", side, *chosen, e.Name, size-1)
	}
	return *chosen, nil
}

func replicaOf(e *engine.Summary, dp int) engine.Replica {
	for _, replica := range e.Replicas {
		if replica.DP == dp {
			return replica
		}
	}
	return engine.Replica{DP: dp}
}

func (r *request) need(present bool, what string) error {
	if present {
		return nil
	}
	return engine.Errorf(engine.CodeInvalid, "the producer %s registered no %s, which a %s consumer needs",
		r.producer.Name, what, r.connector)
}

func (r *request) needEngineID() error { return r.need(r.replica.EngineID != "", "engine_id") }

func (r *request) needSideChannel() error {
	return r.need(r.replica.Ports[sideChannel] != 0, "port named "+sideChannel)
}

func (r *request) needBootstrap() error { return r.need(r.producer.Bootstrap != nil, "bootstrap") }
