"""A rank's weights on kvbus's data plane: fetching its shard of new ones, and offering its own.

The front end calls `open_source` or `open_tensors`, `plan`, `fetch` and `apply`, each on all ranks
and only if all got through the one before. So nothing changes until every rank has its shard.
"""

from __future__ import annotations

import contextlib
import re
import zlib
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, cast

import msgspec
import sglang
import torch
from safetensors import SafetensorError, safe_open
from sglang.srt.layers.quantization.base_config import QuantizeMethodBase
from sglang.srt.model_executor.model_runner_components import weight_updater
from sglang.srt.model_loader.loader import PreshardedModelLoader, post_load_weights
from sglang.srt.runtime_context import get_exec, get_model, get_parallel

from kvbus import KVBusError, UsageError
from kvbus.control import Tensor
from kvbus.integrations import loading
from kvbus.integrations.sglang import options
from kvbus.integrations.sglang.agent.weights_watch import WeightsWatch
from kvbus.integrations.sglang.backend import Manager
from kvbus.weights import Offer, Source, TensorInfo


class DataPlane:
    """Each public method is for `Ranks.call`. The scheduler never waits for the network."""

    def __init__(self, manager: Manager, watch: WeightsWatch) -> None:
        self._manager = manager
        self._watch = watch
        self._runner = manager.scheduler.tp_worker.model_runner
        self._thread = ThreadPoolExecutor(1, "kvbus-weights")  # it starts at its first use
        self._source: Any = None
        self._update: loading.Update | None = None
        self._offers: dict[str, Offer] = {}
        world = get_parallel().world_group
        self._rank, self._ranks = world.rank_in_group, world.world_size

    # ---- Taking weights ----

    def open_source(self, name: str, timeout: float) -> Future[None]:
        settings = {"format": self._format(), "rank": self._rank, **self._options()}

        def open_it() -> None:
            self._source = Source(name, timeout=timeout, **settings)

        return self._thread.submit(open_it)

    def open_tensors(self, encoded: bytes) -> None:
        given = msgspec.msgpack.decode(encoded, type=dict[str, Tensor])
        self._source = _AtHand({name: torch.from_numpy(t.numpy()) for name, t in given.items()})

    def plan(self) -> bytes:
        """Find what this rank's loader reads. It returns that, for every rank's `fetch`."""
        if get_model().weight_cache_mode != "off":
            raise UsageError("its weights are shared with SGLang's weight cache")
        if reason := weight_updater._unsupported_derived_weight_cache_error(self._runner.model):
            raise UsageError(reason)
        model = self._runner.model
        for module in model.modules() if self._source.format else ():
            if reason := getattr(module, "_direct_weight_update_error", None):
                raise UsageError(f"its parameters can't be copied as they are: {reason}")
        with self._weight_scope():
            self._update = loading.Update(
                self._source,
                model,
                gather=None,
                may_skip=self._is_not_the_targets,
                dry_run=not self._is_repacked(),
            )
        return _encoded(self._update.findings)

    def fetch(self, plans: Sequence[bytes]) -> Future[None]:
        update = self._planned()

        def check_and_fetch() -> None:
            update.check(list(map(_decoded, plans)))
            update.fetch()

        return self._thread.submit(check_and_fetch)

    def apply(self, version: str | None) -> None:
        update, updater = self._planned(), self._runner.weight_updater
        self._synchronize()  # the overlap scheduler may have a forward pass under way
        with self._watch.writing(version), self._weight_scope():
            if self._source.format:  # another server's parameters, which are packed already
                update.apply()
                refresh_derived_weights(self._runner.model)
            else:
                updater.begin_weight_update()
                update.apply()
                if incomplete := updater.end_weight_update(run_post_load=False):
                    raise KVBusError(incomplete)
            self._synchronize()

    def discard(self) -> Future[None] | None:
        source, self._source, self._update = self._source, None, None
        return self._thread.submit(source.close) if isinstance(source, Source) else None

    def plan_folder(self, folder: str) -> bytes | None:
        """What this rank's loader would read of a folder, for every rank's `check_folder`."""
        files = sorted(Path(folder).glob("*.safetensors"))
        if not files:
            raise UsageError(f"there is no folder {folder!r} with .safetensors files on its host")
        shapes = {}
        for file in files:
            try:
                with safe_open(file, "pt") as stored:
                    for name in stored.keys():  # noqa: SIM118 - it is no dict
                        shapes[name] = stored.get_slice(name).get_shape()
            except (SafetensorError, OSError) as error:
                raise UsageError(f"can't read {str(file)!r}: {error}") from None
        if self._runner.model_config.quantization or self._is_repacked():
            return None
        dtype = self._runner.model_config.dtype
        blanks = _AtHand({k: torch.empty(v, dtype=dtype, device="meta") for k, v in shapes.items()})

        def may_skip(name: str) -> bool:
            """Checkpoints hold towers and heads that go unused. With a gap, it may be misnamed."""
            return not update.unwritten or self._is_not_the_targets(name)

        with self._weight_scope():
            self._update = update = loading.Update(
                cast(Source, blanks), self._runner.model, gather=None, may_skip=may_skip
            )
        return _encoded(update.findings)

    def check_folder(self, plans: Sequence[bytes | None]) -> None:
        """Refuse now what SGLang would find only after it has written, or would pass over."""
        update, self._update = self._update, None
        if update:
            findings = [_decoded(plan) for plan in plans if plan]
            update.check(findings)
            if not any(any(reads.values()) for _, reads in findings):
                raise UsageError("the model has no place for anything in that folder")

    # ---- Offering them ----

    def offer(self, name: str) -> Future[None] | None:
        if get_exec().moe.enable_eplb:
            raise UsageError("its experts move between ranks (--enable-eplb)")
        if get_parallel().dp_size > 1 and get_parallel().dp_rank:
            return None  # the first replica has the same
        self._synchronize()
        parameters = dict(self._runner.model.named_parameters())
        settings = {"format": self._format(), **self._options()}

        def offer_them() -> None:
            offer = Offer(name, parameters, rank=self._rank, ranks=self._ranks, **settings)
            self._offers[name] = offer

        return self._thread.submit(offer_them)

    def withdraw(self, name: str) -> Future[None] | None:
        return self._thread.submit(self._offers.pop(name).close) if name in self._offers else None

    # ---- Steps ----

    def _format(self) -> str:
        """All that decides which bytes a rank's parameters hold."""
        parallel, moe = get_parallel(), get_exec().moe
        words = [
            f"SGLang {sglang.__version__} on {self._runner.device}",
            f"TP {parallel.tp_size}, PP {parallel.pp_size}, EP {parallel.moe_ep_size}",
            f"attention DP {parallel.attn_dp_size}",
            self._runner.model_config.quantization or "unquantized",
        ]
        if any(hasattr(module, "moe_runner_config") for module in self._runner.model.modules()):
            words.append(f"MoE {moe.moe_runner_backend} {moe.moe_a2a_backend}")
            words.append(Path(moe.init_expert_location).name[:64])
        return ", ".join(words)

    def _options(self) -> dict[str, Any]:
        return options.manager_options(self._manager.kv_args)

    def _planned(self) -> loading.Update:
        if self._update is None:
            raise UsageError("no update was planned")
        return self._update

    def _is_not_the_targets(self, name: str) -> bool:
        """A checkpoint may hold a draft's layers, under "mtp" or after the model's last."""
        layer = re.search(r"\blayers\.([0-9]+)\.", name)
        beyond = layer and int(layer[1]) >= self._runner.model_config.num_hidden_layers
        return bool(beyond or re.search(r"\bmtp[._]", name) or loading.PASSED_OVER.search(name))

    def _is_repacked(self) -> bool:
        """Whether the parameters may have other shapes now than the loader expects."""
        methods = (getattr(each, "quant_method", None) for each in self._runner.model.modules())
        plain = QuantizeMethodBase.restore_weights_before_loading
        return any(
            getattr(type(method), "restore_weights_before_loading", plain) is not plain
            for method in methods
        )

    def _weight_scope(self) -> Any:
        """SGLang 1.0 runs a loader with the MoE settings of its own model."""
        return getattr(self._runner.weight_updater, "weight_scope", contextlib.nullcontext)()

    def _synchronize(self) -> None:
        torch.get_device_module(self._runner.device).synchronize()


def refresh_derived_weights(model: Any) -> None:
    """After parameters were copied past their loaders, which also fill such as Gemma's norms."""
    post_load_weights(model)
    PreshardedModelLoader._rebind_parameter_aliases(model)
    model._weights_invalid_error = None  # SGLang 1.0's note of an update that failed


def _encoded(findings: loading.Findings) -> bytes:
    return zlib.compress(msgspec.msgpack.encode(findings), 1)


def _decoded(plan: bytes) -> loading.Findings:
    findings: loading.Findings = msgspec.msgpack.decode(
        zlib.decompress(plan), type=loading.Findings
    )
    return findings


class _AtHand:
    """Tensors that this process has, in the shape of a `Source`."""

    format = None

    def __init__(self, tensors: dict[str, torch.Tensor]) -> None:
        self._tensors = tensors
        self.tensors = {
            name: TensorInfo(tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."))
            for name, tensor in tensors.items()
        }

    def fetch_slices(self, wanted: Iterable[tuple[str, Any]], *, as_torch: bool) -> list[Any]:
        return [self._tensors[name][tuple(slices)].contiguous() for name, slices in wanted]
