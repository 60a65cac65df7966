"""One rank of an engine: a real worker-side connector with bare attention layers, driven as a model runner would.

The fork server imports this once, so that a rank starts in a second.
"""

import dataclasses
import functools
import gc
import logging
import os
import threading
import time
import traceback
from unittest import mock

import npu
import torch
import zmq
from shapes import BLOCKS, HEAD_SIZE, HEADS, LAYERS, MODEL, MOVED, Shape, random_cache
from vllm.config import KVTransferConfig, set_current_vllm_config
from vllm.distributed import get_tp_group, init_distributed_environment, initialize_model_parallel
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.distributed.kv_transfer.kv_connector.v1.mooncake import mooncake_connector as mooncake
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.attention import Attention
from vllm.plugins import load_plugins_by_group
from vllm.v1.attention.backends.utils import resolve_kv_cache_layout
from vllm.v1.core.kv_cache_planning import get_global_kv_cache_groups, get_kv_cache_configs
from vllm.v1.worker.utils import allocate_kv_cache

import kvregistry
from kvregistry.plugins.peers import Peers

npu.install()

from vllm_ascend import logger as ascend_logger  # noqa: E402
from vllm_ascend.ascend_config import init_ascend_config  # noqa: E402
from vllm_ascend.core.kv_cache_compat import bridge_attention_layout  # noqa: E402
from vllm_ascend.distributed import kv_transfer as ascend_plugin  # noqa: E402
from vllm_ascend.distributed import parallel_state as ascend_groups  # noqa: E402
from vllm_ascend.distributed.kv_transfer.kv_p2p import mooncake_connector as ascend  # noqa: E402
from vllm_ascend.distributed.kv_transfer.kv_p2p import mooncake_layerwise_connector as layerwise  # noqa: E402
from vllm_ascend.worker.sentinel import mooncake_recovery  # noqa: E402


class Messages(logging.Handler):
    def __init__(self):
        super().__init__()
        self.lines = []

    def emit(self, record):
        self.lines.append(record.getMessage())


class Rank:
    """Its public methods are the commands that a test sends."""

    registered_as = ""
    moves_bytes = None
    """The stock class and the method of it that moves a request's bytes."""
    hook = None
    """A stock class and a method of it that the plug-in checks."""

    def __init__(self, shape: Shape, tp: int):
        self.shape, self.tp = shape, tp
        self.messages = Messages()
        self.side_channel_queries = 0
        self._count_side_channel_queries()
        self._note_dials()
        self._guard_the_loop()
        self._observe_peers()
        self._add_gate()
        if shape.other_version:
            stock = getattr(*self.hook)
            setattr(*self.hook, lambda *args: stock(*args))
        self._load_plugins()
        self.config = config = self._configure()
        for name in ("vllm", "kvregistry"):
            logging.getLogger(name).addHandler(self.messages)
        with set_current_vllm_config(config):
            init_distributed_environment(shape.tp, tp, f"tcp://127.0.0.1:{shape.group_port}", tp, "gloo")
            initialize_model_parallel(shape.tp, backend="gloo")
            cache_config = self._plan_cache()
            self.caches = self._allocate(cache_config)
            self.connector = KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, cache_config)
            self.worker = self.connector.connector_worker
            self.connector.register_kv_caches(self.caches)
        if shape.role == "prefill":
            whole = torch.from_numpy(random_cache(shape.seed, shape.block_size))
            for view, layer in zip(self._views(), whole.chunk(shape.tp, dim=4)[tp], strict=True):
                for part, values in zip(view, layer, strict=True):
                    part.copy_(values)

    def _note_dials(self):
        self.dials, stock = [], zmq.Socket.connect
        zmq.Socket.connect = lambda sock, path: self.dials.append(path) or stock(sock, path)

    def _guard_the_loop(self):
        """Notes each call to the registry from this thread, which is the engine's loop."""
        self.calls_on_loop, stock = [], kvregistry.Client._call

        def call(client, *args, **options):
            if threading.current_thread() is threading.main_thread():
                self.calls_on_loop.append(args[:2])
            return stock(client, *args, **options)

        kvregistry.Client._call = call

    def _observe_peers(self):
        """Keeps the plug-in's view of its peers, and notes the boots that it has connected to."""
        self.links, stock = set(), Peers.__init__

        def init(peers, *args, connect, **options):
            def noted(peer):
                connect(peer)
                self.links.add((peer.engine.name, peer.engine.boot_id))

            self.followed = peers
            stock(peers, *args, connect=connect and noted, **options)

        Peers.__init__ = init

    def _add_gate(self):
        self.gate, self.at_gate, stock = threading.Event(), threading.Event(), getattr(*self.moves_bytes)
        self.gate.set()

        @functools.wraps(stock)
        def gated(*args):
            self.at_gate.set()
            self.gate.wait()
            return stock(*args)

        setattr(*self.moves_bytes, gated)

    def _load_plugins(self):
        for load in load_plugins_by_group("vllm.general_plugins").values():
            load()

    def _configure(self):
        shape = self.shape
        transfer = KVTransferConfig(
            kv_connector=self.registered_as,
            kv_role="kv_producer" if shape.role == "prefill" else "kv_consumer",
            kv_buffer_device="cpu",
            kv_port=shape.port,
            engine_id=shape.engine_id,
            kv_connector_extra_config={
                "mooncake_protocol": "tcp",
                "prefill": {"tp_size": shape.prefill_tp, "dp_size": 1},
                "decode": {"tp_size": shape.decode_tp, "dp_size": 1},
            },
        )
        return EngineArgs(
            model=MODEL,
            served_model_name=shape.served_as,
            skip_tokenizer_init=True,
            tensor_parallel_size=shape.tp,
            max_model_len=256,
            block_size=shape.block_size,
            num_gpu_blocks_override=BLOCKS,
            enforce_eager=True,
            kv_transfer_config=transfer,
        ).create_engine_config()

    def _plan_cache(self):
        config, heads = self.config, HEADS // self.shape.tp
        layers = {
            name: Attention(heads, HEAD_SIZE, 1.0, cache_config=config.cache_config, prefix=name)
            for name in (f"model.layers.{i}.self_attn.attn" for i in range(LAYERS))
        }
        wanted = {name: self._adapt(layer.get_kv_cache_config(config)) for name, layer in layers.items()}
        resolve_kv_cache_layout(config, [["LBHNC"]], list(wanted.values()))
        return get_kv_cache_configs(config, [wanted], [1 << 30], get_global_kv_cache_groups(config, [wanted]))[0]

    def _adapt(self, layer_config):
        return layer_config

    def _step(self, metadata):
        self.connector.bind_connector_metadata(metadata)
        self.connector.start_load_kv(None)

    def outcome(self, request, patience):
        """Steps until the request's load ends, and returns "loaded", "failed" or "waiting", and the time."""
        deadline, failed = time.monotonic() + patience, False
        while time.monotonic() < deadline:
            self.idle()
            results = self.connector.get_transfer_results(set())
            failed |= bool(self.connector.get_block_ids_with_load_errors()) or request in results.failed_recving
            # The layerwise connector never reports a failed load as finished.
            if request in results.finished_recving or (failed and isinstance(self, Layerwise)):
                return "failed" if failed else "loaded", time.monotonic()
            time.sleep(0.0002)
        return "waiting", time.monotonic()

    def idle(self):
        """Runs a step that has no request."""
        self._step(self.Metadata())

    def take(self):
        """Returns the blocks that requests load, as layer, K or V, block, token, head and value, and zeroes them."""
        taken = torch.stack([torch.stack([part[MOVED] for part in view]) for view in self._views()])
        for view in self._views():
            for part in view:
                part.zero_()
        return taken.numpy()

    def queries(self):
        return self.side_channel_queries

    def dialled(self, port):
        return f"tcp://127.0.0.1:{port}" in self.dials

    def logged(self, text):
        """Counts the log's lines that have the text."""
        return sum(text in line for line in self.messages.lines)

    def close_gate(self):
        self.at_gate.clear()
        self.gate.clear()

    def is_at_gate(self):
        return self.at_gate.is_set()

    def open_gate(self):
        self.gate.set()

    def has_seen(self, name, boot_id):
        """Reports whether the plug-in's watch takes this boot, or with None no boot, for the engine's live one."""
        targets = self.followed.watch.targets().values()
        boots = {target.engine.boot_id for target in targets if target.engine.name == name}
        return boots == ({boot_id} if boot_id else set())

    def linked(self, name, boot_id):
        return (name, boot_id) in self.links

    def close(self):
        self.connector.shutdown()


class Mooncake(Rank):
    registered_as = "MooncakeConnector"
    Metadata = mooncake.MooncakeConnectorMetadata
    moves_bytes = (mooncake.MooncakeConnectorWorker, "_send_blocks")
    hook = (mooncake.MooncakeConnectorWorker, "handle_new_engine_id")

    def _count_side_channel_queries(self):
        stock = mooncake.MooncakeConnectorWorker._connect_to_prefiller_bootstrap

        async def counted(worker, remote_bootstrap_addr):
            self.side_channel_queries += 1
            await stock(worker, remote_bootstrap_addr)

        mooncake.MooncakeConnectorWorker._connect_to_prefiller_bootstrap = counted

    def _allocate(self, cache_config):
        torch.accelerator.current_device_index = lambda: 0
        layout = self.config.cache_config.get_resolved_kv_cache_layout()
        return allocate_kv_cache(cache_config, torch.device("cpu"), layout)

    def _views(self):
        return [cache.view(torch.int16).transpose(1, 2).chunk(2, dim=3) for cache in self.caches.values()]

    def send(self, request, peer):
        for blocks in ([], [MOVED]):
            metadata = self.Metadata()
            metadata.add_new_req(request, blocks, {"transfer_id": request}, load_remote_cache=False)
            self._step(metadata)

    def receive(self, request, peer):
        metadata = self.Metadata()
        params = {
            "transfer_id": request,
            "remote_engine_id": peer.engine_id,
            "remote_bootstrap_addr": f"http://127.0.0.1:{peer.port}",
        }
        metadata.add_new_req(request, [MOVED], params)
        self._step(metadata)

    def is_called(self, request):
        return request in self.worker.reqs_need_send

    def addresses(self):
        return self.worker.kv_caches_base_addr

    def peers(self):
        """Returns how many peers the rank keeps anything of."""
        if self.shape.role == "decode":
            return len({*self.worker._remote_agents, *self.worker._tp_size} - {self.shape.engine_id})
        return len({key[:2] for key in [*self.worker._layout_by_peer, *self.worker._prepared_transfer_regions]})


class OnAscend(Rank):
    def _load_plugins(self):
        # vLLM loads plug-ins in no set order. Prefills take one here, and decodes the other.
        loads = [super()._load_plugins, ascend_plugin.register_connector]
        for load in loads if self.shape.role == "prefill" else reversed(loads):
            load()

    def _count_side_channel_queries(self):
        stock = self.module.ensure_zmq_send

        def counted(socket, data, *args):
            self.side_channel_queries += ascend.GET_META_MSG in data
            stock(socket, data, *args)

        self.module.ensure_zmq_send = counted
        # The stock start-up looks at its thread only every 3 s.
        self.module.time = mock.Mock(wraps=time, sleep=lambda seconds: time.sleep(min(seconds, 0.1)))

    def _adapt(self, layer_config):
        return dataclasses.replace(layer_config, spec=bridge_attention_layout(layer_config))

    def _allocate(self, cache_config):
        init_ascend_config(self.config)
        ascend.enable_custom_op = lambda: False
        size = (BLOCKS, self.shape.block_size, HEADS // self.shape.tp, HEAD_SIZE)
        names = cache_config.kv_cache_groups[0].layer_names
        return {name: tuple(torch.zeros(size, dtype=torch.bfloat16) for _ in "kv") for name in names}

    def _views(self):
        return [[part.view(torch.int16) for part in cache] for cache in self.caches.values()]


class Ascend(OnAscend):
    registered_as = "MooncakeConnectorV1"
    module, Metadata = ascend, ascend.MooncakeConnectorMetadata
    moves_bytes = (ascend.KVCacheRecvingThread, "_transfer_kv_cache_all_groups")
    hook = (ascend.KVCacheRecvingThread, "_handle_request")

    def send(self, request, peer):
        metadata = self.Metadata()
        metadata.reqs_in_batch, metadata.requests_to_send = {request}, {request: time.time()}
        self._step(metadata)

    def receive(self, request, peer):
        metadata = self.Metadata()
        params = {
            "remote_block_ids": (MOVED,),
            "remote_engine_id": peer.engine_id,
            "remote_request_id": request,
            "remote_host": "127.0.0.1",
            "remote_port": peer.port,
            "remote_ptp_size": peer.tp,
            "num_prompt_blocks": len(MOVED),
            "remote_block_size": peer.block_size,
        }
        metadata.reqs_in_batch = {request}
        metadata.add_new_req(request, (MOVED,), len(MOVED) * self.shape.block_size, params)
        self._step(metadata)

    def recover(self):
        """Rebuilds the transfer engine as vllm-ascend does after a device fault, and returns its new port."""
        regions = mooncake_recovery.release_kv_transfer_resources([self.worker], 10)
        mooncake_recovery.restore_kv_transfer_resources(None, [self.worker], regions)
        return self.worker.te_rpc_port

    def addresses(self):
        return [address for layer in self.worker.kv_caches_base_addr for address in layer]

    def peers(self):
        thread = self.worker.kv_recv_thread
        maps = [value for name, value in vars(thread).items() if isinstance(value, ascend.SizedDict)]
        return len({engine_id for by_id in maps for engine_id in by_id} - {self.shape.engine_id})


class Layerwise(OnAscend):
    registered_as = "MooncakeLayerwiseConnector"
    module, Metadata = layerwise, layerwise.MooncakeLayerwiseConnectorMetadata
    moves_bytes = (layerwise.KVCacheSendingLayerThread, "_transfer_kv_cache")
    hook = (layerwise.MooncakeLayerwiseConnectorWorker, "update_decoder_info")

    def _allocate(self, cache_config):
        # With one decode rank, all of a prefill's ranks exchange heads.
        ascend_groups._P_TP = get_tp_group()
        layerwise.torch = mock.Mock(wraps=torch, device=lambda name: torch.device("cpu"), int32=torch.int32)
        return super()._allocate(cache_config)

    def send(self, request, peer):
        metadata, tokens = self.Metadata(), len(MOVED) * self.shape.block_size
        params = {
            "remote_block_ids": [list(MOVED)],
            "remote_block_size": [peer.block_size],
            "remote_engine_id": peer.engine_id,
            "remote_host": "127.0.0.1",
            "remote_port": peer.port,
            "remote_tp_size": peer.tp,
            "remote_pcp_size": 1,
            "remote_dcp_size": 1,
        }
        metadata.add_new_req(
            request, [list(MOVED)], params, chunk_finish=True, prompt_len=tokens, local_computed_tokens=tokens
        )
        self._step(metadata)
        for name, cache in self.caches.items():
            self.connector.save_kv_layer(name, cache, None)

    def receive(self, request, peer):
        metadata = self.Metadata()
        metadata.add_new_req(request, [list(MOVED)], {})
        self._step(metadata)

    def addresses(self):
        return [address for layer in self.worker.layer_metadata.values() for address in layer.kv_caches_base_addr]

    def peers(self):
        return len({*self.worker.remote_te_port, *self.worker.remote_layer_metadata})


RANKS = {"mooncake": Mooncake, "ascend": Ascend, "ascend-layerwise": Layerwise}


def serve(pipe, shape, tp, environment):
    os.environ.update(environment, VLLM_MOONCAKE_BOOTSTRAP_PORT=str(shape.port))
    with open(shape.log, "a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    try:
        rank = RANKS[shape.connector](shape, tp)
        pipe.send((None, None))
        while True:
            command, args = pipe.recv()
            answer = getattr(rank, command)(*args)
            assert command == "close" or not rank.calls_on_loop, f"the loop called the registry: {rank.calls_on_loop}"
            pipe.send((answer, None))
    except EOFError:
        pass
    except BaseException:
        pipe.send((None, traceback.format_exc()))
    finally:
        os._exit(0)


# The first configuration imports hundreds of modules, and vllm-ascend's then sets the level of each one's logger.
ascend_logger.apply_ascend_log_level = lambda *args, **options: None
EngineArgs(model=MODEL, skip_tokenizer_init=True, enforce_eager=True).create_engine_config()
# A collection in a forked rank would otherwise copy every page of the imports.
gc.freeze()
