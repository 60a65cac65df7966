"""An SGLang plug-in for the tests. It changes nothing, and keeps writing what each rank has cached to a file."""

import functools
import json
import os
import threading
import time
from pathlib import Path


def register():
    from sglang.srt.disaggregation.common import conn

    stock_init, stock_session = conn.CommonKVManager.__init__, conn._get_bootstrap_session
    managers, rank_lookups = [], []

    @functools.wraps(stock_init)
    def init(manager, *args, **kwargs):
        stock_init(manager, *args, **kwargs)
        managers.append(manager)
        if len(managers) == 1:
            threading.Thread(target=_report, args=(managers, rank_lookups), daemon=True).start()

    def session(bootstrap_addr):
        rank_lookups.append(bootstrap_addr)
        return stock_session(bootstrap_addr)

    conn.CommonKVManager.__init__, conn._get_bootstrap_session = init, session


def _report(managers, rank_lookups):
    while True:
        time.sleep(0.25)
        manager = managers[-1]

        def table(name, manager=manager):
            return getattr(manager, name, {}).copy()

        state = {
            "port": manager.rank_port,
            "kv_base_addrs": list(manager.kv_args.kv_data_ptrs),
            "rank_lookups": rank_lookups,
            "rooms": len(table("request_status")),
            "prefills": [rank["rank_port"] for ranks in table("connection_pool").values() for rank in ranks],
            "decoders": [decoder.dst_port for decoder in table("decode_kv_args_table").values()],
            "buffers": len(table("_peers")),
            "sessions": [port for _, port in table("_peer_sessions")],
            "sockets": [int(endpoint.rpartition(":")[2]) for endpoint in table("_socket_cache")],
        }
        path = Path(f"{os.environ['PROBE_PATH']}-{manager.prefill_dp_rank}-{manager.attn_tp_rank}.json")
        path.with_suffix(".new").write_text(json.dumps(state))
        path.with_suffix(".new").replace(path)
