"""vLLM's real scheduler, allocator and connector hooks, with a stand-in for the forward pass.

The stand-in writes numbers that depend on the tokens so far, the layer and the global head. Like
attention, it first reads those of all earlier tokens, and it raises if any is wrong.
"""

import copy
import dataclasses
import itertools
from types import SimpleNamespace

import torch
from vllm import SamplingParams
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.utils.hashing import sha256
from vllm.v1.attention.backends.flash_attn import FlashAttentionBackend
from vllm.v1.attention.ops.paged_attn import PagedAttention
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.kv_cache_interface import (
    FullAttentionSpec,
    MLAAttentionSpec,
    SlidingWindowSpec,
    get_kv_quant_mode,
    replace_as,
)
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.worker.utils import allocate_kv_cache

from tests.engines.servers import wait_until
from tests.engines.vllm import models

_FULL_ONLY = ("attention_chunk_size", "non_causal")
_request_numbers = itertools.count()
kv_cache_utils.init_none_hash(sha256)


class WrongKV(AssertionError):
    pass


@dataclasses.dataclass(frozen=True)
class Shape:
    model: str = "gqa"
    backend: type = FlashAttentionBackend
    layout: str = "LBNHC"
    tp: int = 1
    pp: int = 1
    block_size: int = 16
    kernel_block_size: int | None = None
    blocks: int = 40
    cache_dtype: str = "auto"
    isa: str = "vec"
    draft_layers: int = 0
    sliding_layers: tuple[int, ...] = ()


class Worker:
    def __init__(self, config, shape, rank):
        self.config = copy.copy(config)
        self.config.parallel_config = copy.copy(config.parallel_config)
        self.config.parallel_config.rank = rank
        self.shape = shape
        model, parallel = config.model_config, self.config.parallel_config
        first, end = model.get_layers_start_end_indices(parallel)
        end += shape.draft_layers if end == models.LAYERS else 0
        self.layers = {f"model.layers.{n}.self_attn.attn": n for n in range(first, end)}
        heads = model.get_num_kv_heads(parallel)
        first_head = 0 if model.use_mla else rank % shape.tp * 4 // shape.tp
        self.heads = torch.arange(first_head, first_head + heads)
        spec = (MLAAttentionSpec if model.use_mla else FullAttentionSpec)(
            block_size=shape.block_size,
            num_kv_heads=heads,
            head_size=model.get_head_size(),
            dtype=torch.float32 if shape.cache_dtype == "auto" else torch.uint8,
            kv_quant_mode=get_kv_quant_mode(shape.cache_dtype),
        )
        self.spec = shape.backend.customize_spec(spec)
        self.specs = {
            name: replace_as(self.spec, SlidingWindowSpec, drop=_FULL_ONLY, sliding_window=32)
            if layer in shape.sliding_layers
            else self.spec
            for name, layer in self.layers.items()
        }
        attention = SimpleNamespace(
            get_attn_backend=lambda: shape.backend, kv_cache_dtype=shape.cache_dtype, isa=shape.isa
        )
        config.compilation_config.static_forward_context |= dict.fromkeys(self.layers, attention)

    def start(self, plan):
        layout = self.config.cache_config.get_resolved_kv_cache_layout()
        self.page_size = self.shape.kernel_block_size or self.shape.block_size
        self.caches = allocate_kv_cache(plan, torch.device("cpu"), layout, [self.page_size])
        self.connector = KVConnectorFactory.create_connector(
            self.config, KVConnectorRole.WORKER, plan
        )
        self.connector.register_kv_caches(self.caches)

    def attend(self, blocks, tokens, computed):
        position = torch.arange(len(tokens))
        slot = torch.tensor(blocks)[position // self.shape.block_size] * self.shape.block_size
        slot += position % self.shape.block_size
        page, row = slot // self.page_size, slot % self.page_size
        history = torch.tensor(tokens).cumsum(0) + position
        for name, layer in self.layers.items():
            for number, view in enumerate(self._views(self.caches[name])):
                values = history[:, None] + 31 * layer + 7 * self.heads + 101 * number
                values = values[..., None] + torch.arange(view[0, 0, 0].numel())
                values = (values % 251).to(view.dtype).view(len(tokens), *view.shape[2:])
                if not torch.equal(view[page[:computed], row[:computed]], values[:computed]):
                    raise WrongKV(f"in {name}, heads {self.heads.tolist()}")
                view[page[computed:], row[computed:]] = values[computed:]

    def _views(self, cache):
        """K and V as the backend's kernels find them, each [page, row, head, ...]."""
        heads, size = len(self.heads), self.spec.head_size
        if self.spec.num_head_slots == 2:
            k, v = PagedAttention.split_kv_cache(cache.transpose(0, 1), heads, size)
            return k.permute(0, 3, 1, 2, 4), v.permute(0, 3, 1, 2)
        if self.shape.backend.get_name() == "CPU_ATTN":
            k, v = cache.view(len(cache), heads, 2, -1).unbind(2)
            tiled_k = k.unflatten(2, (size, -1)).permute(0, 3, 1, 2)
            return tiled_k, v.unflatten(2, (-1, size)).transpose(1, 2)
        return cache.transpose(1, 2).split(size, dim=-1)


class Engine:
    def __init__(self, kv_role, shape, **transfer):
        sizes = {name: getattr(shape, name) for name in ("tp", "pp", "block_size", "layout")}
        self.config = config = models.vllm_config(shape.model, kv_role, **sizes, **transfer)
        config.cache_config.num_gpu_blocks_override = shape.blocks
        config.cache_config.num_gpu_blocks = shape.blocks
        self.workers = [Worker(config, shape, rank) for rank in range(shape.tp * shape.pp)]
        specs = [worker.specs for worker in self.workers]
        plans = kv_cache_utils.get_kv_cache_configs(config, specs, [1 << 24] * len(specs))
        for worker, plan in zip(self.workers, plans, strict=True):
            worker.start(plan)
        self.plan = kv_cache_utils.generate_scheduler_kv_cache_config(plans)
        self.scheduler = Scheduler(
            config, self.plan, StructuredOutputManager(config), block_size=shape.block_size
        )
        self._aggregator = KVOutputAggregator(len(self.workers))
        self._hasher = kv_cache_utils.get_request_block_hasher(shape.block_size, sha256)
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
        if not self.scheduler.has_requests():  # as in vLLM, an idle engine does not step
            return
        batch = self.scheduler.schedule()
        self.computed_tokens += batch.total_num_scheduled_tokens
        outputs = [self._execute(worker, batch) for worker in self.workers]
        by_client = self.scheduler.update_from_output(batch, self._aggregator.aggregate(outputs))
        for client in by_client.values():
            self.answers |= {output.request_id: output for output in client.outputs}

    def close(self):
        for worker in self.workers:
            worker.connector.shutdown()

    def _execute(self, worker, batch):
        worker.connector.bind_connector_metadata(batch.kv_connector_metadata)
        names, sampled = list(batch.num_scheduled_tokens), []
        for name, count in batch.num_scheduled_tokens.items():
            request = self.scheduler.requests[name]
            end = request.num_computed_tokens
            blocks = self.scheduler.kv_cache_manager.get_block_ids(name)[0]
            worker.attend(blocks, request.all_token_ids[:end], end - count)
            sampled.append([7] if end == request.num_tokens else [])
        results = worker.connector.get_transfer_results(batch.finished_req_ids)
        worker.connector.clear_connector_metadata()
        return ModelRunnerOutput(
            req_ids=names,
            req_id_to_index={name: index for index, name in enumerate(names)},
            sampled_token_ids=sampled,
            kv_connector_output=KVConnectorOutput(**vars(results)),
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
