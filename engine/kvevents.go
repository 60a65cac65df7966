package engine

import (
	"cmp"
	"fmt"
	"net"
	"net/url"
	"slices"
	"strconv"
	"strings"
)

const (
	maxKVEventSources = 1024
	// maxKVEventBytes bounds their endpoints and topics together, as every watcher gets them with each summary.
	maxKVEventBytes = 128 << 10
)

// KVEventSource is where one DP rank publishes the blocks that enter and leave its cache. The registry reads no event.
type KVEventSource struct {
	// DP is the rank as the engine numbers it in its events.
	DP int `json:"dp" jsonschema:"minimum=0,maximum=1048576"`
	// Endpoint is the ZMQ PUB socket, as tcp://HOST:PORT with a host that others can dial.
	Endpoint string `json:"endpoint" jsonschema:"maxLength=1024"`
	// ReplayEndpoint is the socket that sends past events again, in the same form.
	ReplayEndpoint string `json:"replay_endpoint,omitzero" jsonschema:"maxLength=1024"`
	// Topic is the first frame of each message.
	Topic string `json:"topic,omitzero" jsonschema:"maxLength=1024"`
	// BlockSize is the number of tokens in an event's block, which may differ from kv.block_size.
	BlockSize int `json:"block_size,omitzero" jsonschema:"minimum=0,maximum=1048576"`
}

// Address returns the host and port of a normalized source's Endpoint.
func (s KVEventSource) Address() HostPort {
	u, err := url.Parse(s.Endpoint)
	if err != nil {
		return HostPort{}
	}
	return addressOf(u)
}

// normalizeKVEvents sorts the sources by rank, in a list of its own.
func (s *Spec) normalizeKVEvents() error {
	if len(s.KVEvents) > maxKVEventSources {
		return Errorf(CodeInvalid, "kv_events has %d entries: want at most %d", len(s.KVEvents), maxKVEventSources)
	}
	var sources []KVEventSource
	ranks, size := map[int]bool{}, 0
	for i, source := range s.KVEvents {
		field := fmt.Sprintf("kv_events[%d]", i)
		if err := source.normalize(field); err != nil {
			return err
		}
		if ranks[source.DP] {
			return invalid(field+".dp", source.DP, "an earlier entry has the same rank")
		}
		ranks[source.DP], sources = true, append(sources, source)
		size += len(source.Endpoint) + len(source.ReplayEndpoint) + len(source.Topic)
	}
	if size > maxKVEventBytes {
		return Errorf(CodeTooLarge, "the endpoints and topics of kv_events have %d bytes, over the limit of %d", size, maxKVEventBytes)
	}
	slices.SortFunc(sources, func(a, b KVEventSource) int { return cmp.Compare(a.DP, b.DP) })
	s.KVEvents = sources
	return nil
}

func (s *KVEventSource) normalize(field string) error {
	var replay error
	if s.ReplayEndpoint != "" {
		replay = normalizeSocket(field+".replay_endpoint", &s.ReplayEndpoint)
	}
	return firstError(
		checkRange(field+".dp", s.DP, 0, maxCount),
		normalizeSocket(field+".endpoint", &s.Endpoint),
		replay,
		checkLength(field+".topic", s.Topic, 1024),
		checkRange(field+".block_size", s.BlockSize, 0, maxCount),
	)
}

func normalizeSocket(field string, socket *string) error {
	address, isTCP := strings.CutPrefix(strings.TrimSpace(*socket), "tcp://")
	host, digits, err := net.SplitHostPort(address)
	port, _ := strconv.Atoi(digits)
	if !isTCP || err != nil || port < 1 || port > maxPort {
		return invalid(field, *socket, "want an address such as tcp://192.0.2.10:5557")
	}
	host, err = parseHost(field+"'s host", host)
	if err == nil {
		*socket = "tcp://" + net.JoinHostPort(host, strconv.Itoa(port))
	}
	return err
}
