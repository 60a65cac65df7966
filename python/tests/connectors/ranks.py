"""One rank of an engine: a real worker-side connector with bare attention layers, driven as a model runner would.

The fork server imports this once, so that a rank starts in a second.
"""

import contextlib
import functools
import gc
import logging
import os
import threading
import time
import traceback

import torch
import zmq
from shapes import BLOCKS, HEAD_SIZE, HEADS, LAYERS, MODEL, MOVED, Shape, random_cache
from vllm.config import KVTransferConfig, set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.attention import Attention
from vllm.v1.attention.backends.utils import resolve_kv_cache_layout
from vllm.v1.core import kv_cache_planning as planning

import kvregistry
from failing_steps import FailingStep
from kvregistry.plugins import vllm as entry_point
from kvregistry.plugins.core.peers import Peers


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
        self._first_contents = self._contents()

    def _contents(self):
        return torch.stack([part for view in self._views() for part in view])

    def is_untouched(self):
        return torch.equal(self._contents(), self._first_contents)

    def wrapped_methods(self):
        threads = [getattr(self.worker, name, None) for name in ("kv_recv_thread", "kv_send_layer_thread")]
        found = [vars(each) for each in (self.connector, self.worker, *threads) if each is not None]
        wrappers = [value.func for each in found for value in each.values() if isinstance(value, functools.partial)]
        return [wrapper.__name__ for wrapper in wrappers if wrapper.__module__.startswith("kvregistry")]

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
        entry_point.register()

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
        arguments = config, [wanted], [1 << 30], planning.get_global_kv_cache_groups(config, [wanted])
        if hasattr(planning, "get_kv_cache_configs"):  # up to vLLM 0.35
            return planning.get_kv_cache_configs(*arguments)[0]
        return planning.plan_kv_cache(*arguments)[1][0]

    def _adapt(self, layer_config):
        return layer_config

    def _step(self, metadata):
        self.connector.bind_connector_metadata(metadata)
        self.connector.start_load_kv(None)

    def outcome(self, request, timeout):
        """Steps until the request's load ends, and returns "loaded", "failed" or "waiting", and the time."""
        deadline, failed = time.monotonic() + timeout, False
        while time.monotonic() < deadline:
            self.idle()
            results = self.connector.get_transfer_results(set())
            failed |= bool(self.connector.get_block_ids_with_load_errors()) or request in results.failed_recving
            # The layerwise connector never reports a failed load as finished.
            if request in results.finished_recving or (failed and self.shape.connector == "ascend-layerwise"):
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
        return self.followed._own is not None and boots == ({boot_id} if boot_id else set())

    def linked(self, name, boot_id):
        return (name, boot_id) in self.links

    def close(self):
        self.connector.shutdown()


def serve(rank_class, pipe, shape, tp, environment):
    os.environ.update(environment, VLLM_MOONCAKE_BOOTSTRAP_PORT=str(shape.port))
    with open(shape.log, "a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    try:
        failing = FailingStep(shape.failing_step)
        with failing if shape.failing_step is not None and tp == shape.tp - 1 else contextlib.nullcontext():
            rank = rank_class(shape, tp)
        rank.failed_step = lambda: failing.step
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


# The first configuration imports hundreds of modules.
EngineArgs(model=MODEL, skip_tokenizer_init=True, enforce_eager=True).create_engine_config()
# A collection in a forked rank would otherwise copy every page of the imports.
gc.freeze()
