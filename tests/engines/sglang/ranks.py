"""Ranks without servers: SGLang's own flags, caches and KVArgs, the adapter, and real NATS."""

import contextlib
import json
from array import array
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from sglang.srt import runtime_context
from sglang.srt.disaggregation import utils
from sglang.srt.disaggregation.decode import DecodePreallocQueue
from sglang.srt.disaggregation.prefill import PrefillBootstrapQueue
from sglang.srt.distributed.utils import get_pp_indices
from sglang.srt.managers.schedule_batch import Req
from sglang.srt.plugins import load_plugins
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.server_args import prepare_server_args

from kvbus import KVPoll
from kvbus.integrations.sglang import versions
from kvbus.integrations.sglang.backend import managers
from tests.engines.servers import free_port, wait_until
from tests.engines.sglang import caches
from tests.engines.sglang.servers import new_room

load_plugins()
KVBUS = utils.TransferBackend("kvbus")
AUX_SLOTS = 4


@dataclass(frozen=True)
class Side:
    """One server's shape."""

    cache: object = caches.attention
    tp: int = 1
    pp: int = 1
    dp: int = 1
    page_size: int = 4
    draft: object = None
    flags: str = ""
    hidden_size: int = 16  # of the aux row that seeds a draft. SGLang gives 16 if there is none


class Rank:
    """One scheduler's share of a server, set up by SGLang's own queue."""

    def __init__(self, server_args, side, pp, tp, dp):
        parallel = runtime_context.get_parallel()
        self.dp = parallel.attn_dp_rank + dp
        self.is_last_stage = pp == side.pp - 1
        part = caches.Part(
            tp=parallel.attn_tp_rank,
            tp_size=parallel.attn_tp_size,
            layers=range(*get_pp_indices(caches.LAYERS, pp, side.pp)),
            page_size=side.page_size,
        )
        self.contents = caches.Contents(part)
        cache = side.cache(part, self.contents)
        draft = side.draft(part, self.contents) if side.draft and self.is_last_stage else None
        self.aux = utils.MetadataBuffers(AUX_SLOTS, side.hidden_size, torch.float32, 0)
        self.cache = cache
        self.prefills = server_args.disaggregation_mode == "prefill"
        self._queue = _queue(self.prefills, server_args, cache, draft)
        vars(self._queue).update(tp_rank=tp, pp_rank=pp, metadata_buffers=self.aux)
        self.manager = self._queue.kv_manager = self._queue._init_kv_manager()

    def open(self, address, req):
        """The sender or receiver that SGLang's queue makes for this request."""
        req.bootstrap_host, _, port = address.rpartition(":")
        req.bootstrap_host, req.bootstrap_port = req.bootstrap_host.strip("[]"), int(port)
        if self.prefills:
            self._queue.bootstrap_port = port
            self._queue.create_sender(req, caches.HEADS)
            return vars(req).pop("disagg_kv_sender")
        with mock.patch("sglang.srt.disaggregation.decode.move", create=True):
            return self._queue._create_receiver_and_enqueue(req).kv_receiver

    def state_indices(self, pages, prefix_tokens, mamba_slot):
        """As SGLang's schedulers make them."""
        size = self.contents.part.page_size
        lists = {
            "mamba": [np.array(mamba_slot)],
            "swa": pages[-caches.WINDOW_PAGES :],
            "dsa": pages[prefix_tokens // size :],
            "block_scale": pages[prefix_tokens // size :],
            "block_scale_swa": pages[-caches.WINDOW_PAGES :],
            "swa_ring": pages[prefix_tokens // size :],
            "c128_state": np.array([mamba_slot]),
        }
        return [lists[state.value] for state in self.manager.kv_args.state_types]


def _queue(prefills, server_args, cache, draft):
    """SGLang's own queue, with stand-ins for the scheduler and the allocator around it."""
    config = runtime_context.process_model_config()
    runner = SimpleNamespace(kv_cache_dtype_str="auto", model_config=config)
    allocator = SimpleNamespace(
        storage=None, state=None, get_kvcache=lambda: cache, window_pool_names=tuple
    )
    tables = {"req_to_token_pool": None, "token_to_kv_pool_allocator": allocator}
    queue = object.__new__(PrefillBootstrapQueue if prefills else DecodePreallocQueue)
    queue.scheduler = SimpleNamespace(
        server_args=server_args,
        model_config=config,
        tp_worker=SimpleNamespace(model_runner=runner),
        rust_server=None,
        enable_hisparse=False,
        disaggregation_mode=utils.DisaggregationMode(server_args.disaggregation_mode),
        spec_algorithm=SimpleNamespace(is_dflash_family=bool),
        **tables,
    )
    vars(queue).update(
        tables,
        transfer_backend=KVBUS,
        token_to_kv_pool=cache,
        draft_token_to_kv_pool=draft,
        is_mla_backend=utils.is_mla_backend(cache),
        enable_staging=False,
        draft_kv_ring=None,
        corrector_context=None,
        corrector_on_wire=False,
        max_input_len=2**20,
        queue=[],
    )
    return queue


def new_req(room, token_ids, **more):
    ids = array("q", token_ids)
    return Req(f"request-{room}", "", ids, SamplingParams(), bootstrap_room=room, **more)


def hold_next_chunk(sender, fired):
    """Does what SGLang does when a kernel may still write the chunk."""
    setattr(sender, versions.WAIT_EVENT, SimpleNamespace(query=fired))


class Lab(contextlib.ExitStack):
    """Starts all the ranks of servers in this process."""

    def __init__(self, model_folder):
        super().__init__()
        self._model_folder = model_folder
        config = {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "hidden_size": 8 * caches.HEAD_DIM,
            "intermediate_size": 256,
            "num_attention_heads": 8,
            "num_key_value_heads": caches.HEADS,
            "num_hidden_layers": caches.LAYERS,
            "full_attention_layer_ids": caches.FULL_LAYERS,
        }
        (model_folder / "config.json").write_text(json.dumps(config))

    def server_args(self, role, side):
        flags = f"""
            --device cpu --attention-backend torch_native --skip-tokenizer-init --dtype float16
            --disaggregation-mode {role} --disaggregation-transfer-backend kvbus
            --port {free_port()} --disaggregation-bootstrap-port {free_port()}
            --tp-size {side.tp} --pp-size {side.pp} --dp-size {side.dp} --page-size {side.page_size}
            {side.flags} --model-path
        """
        return prepare_server_args([*flags.split(), str(self._model_folder)])

    def context(self, server_args, world_rank=0, dp=None):
        place = runtime_context.SpawnRanks(world_rank=world_rank, dp_rank=dp, gpu_id=world_rank)
        context = runtime_context.create_context(server_args, role="scheduler", ranks=place)
        return runtime_context.use_context(context)

    def adopt(self, rank):
        self.callback(rank.manager.bus.close, 0)
        self.callback(managers().remove, rank.manager)
        return rank

    def start(self, role, side=None):
        side = side or Side()
        server_args, ranks = self.server_args(role, side), []
        for dp, pp, tp in np.ndindex(side.dp, side.pp, side.tp):
            with self.context(server_args, pp * side.tp + tp, dp if side.dp > 1 else None):
                ranks.append(self.adopt(Rank(server_args, side, pp, tp, dp)))
        self.enter_context(self.context(server_args))  # SGLang's requests read their server's flags
        return ranks


def reach(state, *handles):
    wait_until(lambda: all(h.poll() in (state, KVPoll.Failed) for h in handles), state.name)
    for handle in handles:
        if state is not KVPoll.Failed and handle.poll() == KVPoll.Failed:
            handle.failure_exception()


class Request:
    """One prompt's hand-off, with the calls that SGLang's schedulers make, in their order."""

    def __init__(self, prefill, decode, tokens=37, cached=0, room=None, address=None, reqs=None):
        """`reqs(rank, room)` makes the request that a rank gets, if not the same on all."""
        self.room = new_room() if room is None else room
        self.tokens, self.cached = tokens, cached
        address = address or prefill[0].manager.bus.name
        reqs = reqs or (lambda rank, room: new_req(room, range(tokens)))
        self.senders = {rank: rank.open(address, reqs(rank, self.room)) for rank in prefill}
        self.receivers = {rank: rank.open(address, reqs(rank, self.room)) for rank in decode}
        for receiver in self.receivers.values():
            receiver.init(0)

    @property
    def handles(self):
        return [*self.senders.values(), *self.receivers.values()]

    def give_pages(self):
        reach(KVPoll.WaitingForInput, *self.receivers.values())
        for rank, receiver in self.receivers.items():
            pages = self.pages(rank, seed=1)
            state = rank.state_indices(pages, self.cached, mamba_slot=3)
            uncached = pages[self.cached // rank.contents.part.page_size :]
            receiver.send_metadata(uncached, 2, state, decode_prefix_len=self.cached)

    def send(self, chunk_pages=3, wait=True, **keywords):
        if wait:
            reach(KVPoll.WaitingForInput, *self.senders.values())
        for rank, sender in self.senders.items():
            prefix, pages = sender.pop_decode_prefix_len(), self.pages(rank, seed=2)
            left = pages[prefix // rank.contents.part.page_size :]
            sender.init(len(left), 1)
            rank.contents.compute(pages, mamba_slot=1)
            rank.aux.bootstrap_room[1, 0] = self.room
            rank.aux.output_ids[1, 0] = 7 if rank.is_last_stage else -1
            *chunks, final = np.split(left, range(chunk_pages, len(left), chunk_pages))
            for chunk in chunks:
                sender.send(chunk, None)
            assert sender.should_send_kv_chunk(len(final), True)
            sender.send(final, rank.state_indices(pages, prefix, mamba_slot=1), **keywords)

    def check(self):
        reach(KVPoll.Success, *self.handles)
        for rank in self.receivers:
            rank.contents.check(self.pages(rank, seed=1), self.tokens, self.cached, mamba_slot=3)
            assert rank.aux.output_ids[:, 0].tolist() == [0, 0, 7, 0]
            assert rank.aux.bootstrap_room[2, 0].item() == self.room
        for handle in self.handles:
            handle.clear()

    def run(self):
        self.give_pages()
        self.send()
        self.check()

    def pages(self, rank, seed):
        size = rank.contents.part.page_size
        shuffled = np.random.default_rng(seed).permutation(
            max(caches.TOKENS // size, caches.FEWEST_PAGES)
        )
        return shuffled[: -(-self.tokens // size)].astype(np.int32)
