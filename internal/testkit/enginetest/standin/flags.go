package main

import (
	"encoding/json"
	"fmt"
	"slices"

	"github.com/spf13/pflag"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/agent/network"
	"github.com/kvregistry/kvregistry/internal/testkit/enginetest"
)

// commonFlags refuses a flag that it does not know, as an engine would.
func commonFlags(o *enginetest.Options, host string, port int) *pflag.FlagSet {
	flags := pflag.NewFlagSet("", pflag.ContinueOnError)
	flags.StringVar(&o.Host, "host", host, "")
	flags.IntVar(&o.Port, "port", port, "")
	flags.StringVar(&o.Revision, "revision", "", "")
	return flags
}

func readVLLM(args []string) (o enginetest.Options, err error) {
	flags := commonFlags(&o, "0.0.0.0", 8000)
	config := flags.String("kv-transfer-config", "", "")
	if err := flags.Parse(args); err != nil {
		return o, err
	}
	var transfer struct {
		Role string `json:"kv_role"`
	}
	if err := json.Unmarshal([]byte(*config), &transfer); err != nil || flags.NArg() != 2 || flags.Arg(0) != "serve" {
		return o, fmt.Errorf("got %q: want serve MODEL --kv-transfer-config JSON", args)
	}
	o.Role = map[string]engine.Role{"kv_producer": engine.Prefill, "kv_consumer": engine.Decode}[transfer.Role]
	o.Connector, o.Model = engine.NIXL, flags.Arg(1)
	o.Recorded = map[string]any{"id": o.Model, "root": o.Model}
	return o, nil
}

func readSGLang(args []string) (o enginetest.Options, err error) {
	if len(args) < 2 || !slices.Equal(args[:2], []string{"-m", "sglang.launch_server"}) {
		return o, fmt.Errorf("got %q: want -m sglang.launch_server", args)
	}
	flags := commonFlags(&o, "127.0.0.1", 30000)
	flags.StringVar(&o.Model, "model-path", "", "")
	flags.StringVar((*string)(&o.Role), "disaggregation-mode", "", "")
	flags.IntVar(&o.BootstrapPort, "disaggregation-bootstrap-port", 8998, "")
	rank := flags.Int("node-rank", 0, "")
	flags.Int("nnodes", 1, "")
	flags.String("dist-init-addr", "", "")
	flags.Bool("enable-metrics", false, "")
	tp := flags.Int("tp-size", 1, "")
	if err := flags.Parse(args[2:]); err != nil {
		return o, err
	}
	if o.Role != engine.Prefill {
		o.BootstrapPort = 0
	}
	if *rank > 0 {
		o.Port = 0
	}
	o.Connector, o.RankHost = engine.SGLang, ownAddress()
	o.Recorded = map[string]any{
		"id": o.Model, "served_model_name": o.Model, "model_path": o.Model, "tokenizer_path": o.Model,
		"revision": o.Revision, "host": o.Host, "tp_size": *tp, "attn_tp_size": *tp,
	}
	return o, nil
}

// ownAddress is what SGLang gives its peers: the address on the default route.
func ownAddress() string {
	machine := network.Read()
	if a, ok := machine.On(machine.Default, network.Family{}); ok {
		return a.IP.String()
	}
	return ""
}
