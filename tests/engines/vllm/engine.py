"""vLLM's real scheduler, allocator and connector hooks, with stand-ins for a model's layers."""

import contextlib
import copy
import dataclasses
import functools
import itertools
from types import SimpleNamespace

import torch
from vllm import SamplingParams
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.distributed.utils import get_pp_indices
from vllm.utils.hashing import sha256
from vllm.v1.attention.backends.flash_attn import FlashAttentionBackend
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.worker.utils import allocate_kv_cache

from kvbus.integrations.vllm import versions
from tests.engines.servers import wait_until
from tests.engines.vllm import models
from tests.engines.vllm.layers import Attention, Index, Recurrent

_request_numbers = itertools.count()
kv_cache_utils.init_none_hash(sha256)


@dataclasses.dataclass(frozen=True)
class Shape:
    model: str = "gqa"
    layers: str = "F" * models.LAYERS  # a letter for each, as in layers.py
    index: bool = False  # whether each layer also has sparse MLA's
    backend: type = FlashAttentionBackend
    layout: str = "LBNHC"
    tp: int = 1
    pp: int = 1
    cp: int = 1  # ranks that share a prefill's computing
    block_size: int = 16
    kernel_block_size: int | None = None
    blocks: int = 40
    cache_dtype: str = "auto"
    isa: str = "vec"
    hybrid_manager: bool = True
    prefix_caching: bool = True
    draft: str | None = None  # the name of a draft's one layer, which is of the model "gqa"
    draft_tokens: int = 0
    runs_ahead: bool = False  # as on a GPU, it schedules a step while the last is in flight

    @property
    def has_state(self):
        return bool(set(self.layers) & set("GML"))


class Worker:
    def __init__(self, config, shape, rank):
        self.config, self.shape = copy.copy(config), shape
        self.config.parallel_config = copy.copy(config.parallel_config)
        self.config.parallel_config.rank = rank
        self.layers = dict(self._layers(rank % shape.tp, rank // (shape.tp * shape.cp)))
        self.config.compilation_config = copy.copy(config.compilation_config)
        self.config.compilation_config.static_forward_context = self.layers
        if shape.draft:
            draft = models.model_config("gqa")
            self.config.speculative_config = SimpleNamespace(draft_model_config=draft)

    def start(self, plan):
        layout = self.config.cache_config.get_resolved_kv_cache_layout()
        groups = plan.kv_cache_groups
        self._group_of = {name: n for n, group in enumerate(groups) for name in group.layer_names}
        sizes = [
            versions.block_size_of(group)
            if any(isinstance(self.layers[name], Recurrent) for name in group.layer_names)
            else self.shape.kernel_block_size or versions.block_size_of(group)
            for group in groups
        ]
        self.caches = allocate_kv_cache(plan, torch.device("cpu"), layout, sizes)
        next(iter(self.caches.values())).untyped_storage().fill_(0xFF)  # NaN, in any float
        for name, layer in self.layers.items():
            layer.bind_kv_cache(self.caches[name])
        self.connector = KVConnectorFactory.create_connector(
            self.config, KVConnectorRole.WORKER, plan
        )
        self.connector.register_kv_caches(self.caches)

    def zero(self, blocks):
        for name, layer in self.layers.items():
            if not isinstance(layer, Recurrent):
                self.caches[name].unflatten(0, (self.shape.blocks, -1))[blocks] = 0

    def forward(self, blocks, tokens, computed):
        history = torch.tensor(tokens).cumsum(0) + torch.arange(len(tokens))
        for name, layer in self.layers.items():
            layer.run(blocks[self._group_of[name]], history, computed)

    def _layers(self, tp_rank, pp_rank):
        shape, model = self.shape, self.config.model_config
        full = Attention("F", 0, model, shape, tp_rank, shape.backend)
        full.declared()
        for number in range(*get_pp_indices(models.LAYERS, pp_rank, shape.pp)):
            letter, name = shape.layers[number], f"model.layers.{number}"
            if letter in "GML":
                yield f"{name}.mixer", Recurrent(letter, number, shape, tp_rank, full.page_bytes)
                continue
            if shape.index:
                yield f"{name}.self_attn.indexer.k_cache", Index(number, shape)
            attention = Attention(letter, number, model, shape, tp_rank, shape.backend)
            yield f"{name}.self_attn.attn", attention
        if shape.draft and pp_rank == shape.pp - 1:
            backend = FlashAttentionBackend if model.use_mla else shape.backend
            draft = models.model_config("gqa")
            yield shape.draft, Attention("F", models.LAYERS, draft, shape, tp_rank, backend)


def _plans(config, workers):
    """Each worker's caches and the scheduler's, as vLLM's engine core works them out."""
    declared = [{name: each.declared() for name, each in w.layers.items()} for w in workers]
    arguments = config, declared, [1 << 24] * len(workers)
    planner = kv_cache_utils
    if versions.HAS_MANAGER_CONFIGS:
        from vllm.v1.core import kv_cache_planning as planner

        arguments += (planner.get_global_kv_cache_groups(config, declared),)
    if hasattr(planner, "plan_kv_cache"):  # since 0.36
        return planner.plan_kv_cache(*arguments)[::-1]
    plans = planner.get_kv_cache_configs(*arguments)
    return plans, kv_cache_utils.generate_scheduler_kv_cache_config(plans)


class Engine:
    def __init__(self, kv_role, shape, **transfer):
        self.config = config = models.vllm_config(shape, kv_role, **transfer)
        self.workers = [Worker(config, shape, n) for n in range(shape.tp * shape.cp * shape.pp)]
        plans, self.plan = _plans(config, self.workers)
        sizes = kv_cache_utils.resolve_kv_cache_block_sizes(self.plan, config)
        alignment = kv_cache_utils.resolve_cache_hit_alignment_tokens(self.plan, config, *sizes)
        for plan in (*plans, self.plan):
            plan.hash_block_size, plan.cache_hit_alignment_tokens = sizes[1], alignment
        for worker, plan in zip(self.workers, plans, strict=True):
            worker.start(plan)
        config.scheduler_config.async_scheduling = self._runs_ahead = shape.runs_ahead
        self._in_flight = None
        kind = AsyncScheduler if shape.runs_ahead else Scheduler
        self.scheduler = kind(config, self.plan, StructuredOutputManager(config), *sizes)
        self._aggregator = KVOutputAggregator(len(self.workers))
        self._hasher = kv_cache_utils.get_request_block_hasher(sizes[1], sha256)
        side = self.scheduler.connector._scheduler
        side.start_lending(self.scheduler, self._hasher)  # as the agent does
        self.loans = side.loans
        self.features = [name for name, obstacle in side.obstacles.items() if not obstacle]
        self.launch = lambda kernel: kernel()  # a GPU would only queue it
        self.answers = {}  # the last output, by request id
        self.computed_tokens = 0

    def add(self, tokens, params, max_tokens=1, sampling=None, **fields):
        extra = {"kv_transfer_params": params}
        sampling = SamplingParams(max_tokens=max_tokens, extra_args=extra, **(sampling or {}))
        name = f"request-{next(_request_numbers)}"
        request = Request(name, list(tokens), sampling, None, block_hasher=self._hasher, **fields)
        self.scheduler.add_request(request)
        return request

    def abort(self, request):
        self.scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)

    @property
    def blocks_in_use(self):
        pool = self.scheduler.kv_cache_manager.block_pool
        return pool.num_gpu_blocks - 1 - pool.get_num_free_blocks()  # one is the null block

    def step(self):
        # As in vLLM, an idle engine does not step.
        batch = self.scheduler.schedule() if self.scheduler.has_requests() else None
        self._read_outputs()
        if batch:
            self.computed_tokens += batch.total_num_scheduled_tokens
            self._in_flight = batch, [self._execute(worker, batch) for worker in self.workers]
        if not self._runs_ahead:
            self._read_outputs()

    def close(self):
        for worker in self.workers:
            worker.connector.shutdown()

    def _read_outputs(self):
        if not self._in_flight:
            return
        (batch, outputs), self._in_flight = self._in_flight, None
        by_client = self.scheduler.update_from_output(batch, self._aggregator.aggregate(outputs))
        for client in by_client.values():
            self.answers |= {output.request_id: output for output in client.outputs}

    def _execute(self, worker, batch):
        if batch.new_block_ids_to_zero:  # each of vLLM's model runners does this first
            self.launch(functools.partial(worker.zero, batch.new_block_ids_to_zero))
        worker.connector.bind_connector_metadata(batch.kv_connector_metadata)
        names, sampled = list(batch.num_scheduled_tokens), []
        for name, count in batch.num_scheduled_tokens.items():
            request = self.scheduler.requests[name]
            end = request.num_computed_tokens
            blocks = self.scheduler.kv_cache_manager.get_block_ids(name)
            tokens = request.all_token_ids[:end]
            self.launch(functools.partial(worker.forward, blocks, tokens, end - count))
            sampled.append([7] if end == request.num_tokens else [])
        results = worker.connector.get_transfer_results(batch.finished_req_ids)
        worker.connector.clear_connector_metadata()
        places = {"req_id_to_index": {name: index for index, name in enumerate(names)}}
        return ModelRunnerOutput(
            req_ids=names,
            **({} if versions.HAS_MANAGER_CONFIGS else places),
            sampled_token_ids=sampled,
            kv_connector_output=KVConnectorOutput(**dataclasses.asdict(results)),
        )


class EnginePair:
    def __init__(self, prefill, decode):
        self.prefill, self.decode = prefill, decode

    def run_until(self, condition, what):
        def stepped():
            self.prefill.step()
            self.decode.step()
            return condition()

        wait_until(stepped, what, timeout=20, every=0.001)

    def ticket(self, tokens, **fields):
        request = self.prefill.add(tokens, {"do_remote_decode": True}, **fields)
        self.run_until(request.is_finished, "prefill")
        return self.prefill.answers[request.request_id].kv_transfer_params

    def finish(self, *requests):
        """How each of decode's requests ended, once neither engine holds a block."""
        self.run_until(lambda: all(r.is_finished() for r in requests), "decode")
        self.run_until(
            lambda: not (self.prefill.blocks_in_use or self.decode.blocks_in_use), "free blocks"
        )
        return [str(request.get_finished_reason()) for request in requests]

    def hand_off(self, tokens):
        """How the request ended, and how many tokens decode computed for its one output."""
        before = self.decode.computed_tokens
        [reason] = self.finish(self.decode.add(tokens, self.ticket(tokens)))
        return reason, self.decode.computed_tokens - before


@contextlib.contextmanager
def queue_stopped(engine):
    """New requests wait, as they do when every place in the batch is taken."""
    places, engine.scheduler.max_num_active_reqs = engine.scheduler.max_num_active_reqs, 0
    yield
    engine.scheduler.max_num_active_reqs = places


def managers(engine):
    return [rank.connector._worker.manager for rank in engine.workers]


def open_rooms(engine):
    return sum(manager.health().open_rooms for manager in managers(engine))
