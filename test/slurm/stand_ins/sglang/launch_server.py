"""Stands in for SGLang's server."""

import argparse

from launch import serve

parser = argparse.ArgumentParser()
for flag in ("--model-path", "--host", "--disaggregation-mode", "--dist-init-addr"):
    parser.add_argument(flag, required=True)
for flag in ("--port", "--disaggregation-bootstrap-port", "--nnodes", "--node-rank"):
    parser.add_argument(flag, type=int, required=True)
parser.add_argument("--enable-metrics", action="store_true")
parser.add_argument("--revision", default="")
parser.add_argument("--tp-size")
args = parser.parse_args()

options = {"Connector": "sglang", "Role": args.disaggregation_mode, "Model": args.model_path, "Revision": args.revision}
if args.disaggregation_mode == "prefill":
    options["BootstrapPort"] = args.disaggregation_bootstrap_port
serve(options | {"Host": args.host, "Port": args.port}, args.node_rank, args.dist_init_addr)
