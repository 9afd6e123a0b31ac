"""Feeds an engine's own weight loader from a `kvbus.weights.Source`, one rank's shard only.

Only the loader knows which part of each tensor its rank takes. So it is run twice: first dry, on
placeholders that record what it reads, and then for real, once just that has been fetched.
"""

from __future__ import annotations

import gc
import logging
import math
import re
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch

from kvbus import KVBusError, UsageError
from kvbus.integrations.placeholders import DryRun, Placeholder, Reader, ones
from kvbus.weights import Source, TensorInfo

log = logging.getLogger("kvbus")

# For each axis, where a part of a tensor starts and stops.
Box = tuple[tuple[int, int], ...]
# What one rank's dry run has found: why its loader refuses the tensors, or else what it reads.
Findings = tuple[str | None, dict[str, set[Box]]]
Loader = Callable[[Iterable[tuple[str, torch.Tensor]]], object]

# Checkpoints hold these, and loaders pass them over: a tied head, and tables that are computed.
PASSED_OVER = re.compile(r"(^|\.)(lm_head\.weight|inv_freq|cos_cached|sin_cached)$")


class Update:
    """New weights for one rank's model, in three steps of which only the last changes it.

    1. The constructor, on the model's thread: the dry run. It raises UsageError, on every rank
       alike, for a tensor that the loader refuses, or that the ranks together don't read all of.
    2. `fetch`, on any thread, while the model goes on serving.
    3. `apply`, on the model's thread, once every rank's `fetch` has succeeded.

    An offer with a `format` holds another instance's `named_parameters()`, which are copied as
    they are, with no loader.

    Args:
        load: The loader, by default `model.load_weights`. It must not post-process the model.
        gather: Takes this rank's value, and returns those of all the ranks that share one copy
            of the model, as `all_gather_object` does. Ranks that can't wait for each other give
            None, exchange their `findings` in another way, and call `check`.
        may_skip: Whether it is fine that no rank reads the tensor of this name.
        dry_run: False if the loader can't run on the model as it is now. Whole tensors are then
            fetched, and their names and shapes are not checked.

    Attributes:
        unwritten: The names of this rank's parameters for which the tensors have nothing.
    """

    def __init__(
        self,
        source: Source,
        model: Any,
        *,
        load: Loader | None = None,
        gather: Callable[[Any], list[Any]] | None = lambda own: [own],
        may_skip: Callable[[str], object] = PASSED_OVER.search,
        dry_run: bool = True,
    ) -> None:
        self._source = source
        self._load = partial(_copy_own, model) if source.format else load or model.load_weights
        self._parts: dict[str, dict[Box, torch.Tensor]] | None = None
        self.unwritten: list[str] = []
        refusal, self._reads = None, {name: {_whole(info)} for name, info in source.tensors.items()}
        try:
            if source.format:
                self._check_own(model)
            elif dry_run:
                self._reads = self._dry_run(model)
        except UsageError as error:
            refusal = str(error)
        self._may_skip = may_skip
        self.findings: Findings = refusal, {} if source.format else self._reads
        if gather:
            self.check(gather(self.findings))

    def check(self, ranks: list[Findings]) -> None:
        for refusal, _ in ranks:
            if refusal:
                raise UsageError(refusal)
        if not self._source.format:
            for name, info in self._source.tensors.items():
                read = set().union(*[reads.get(name, ()) for _, reads in ranks])
                if read or not self._may_skip(name):
                    _check_all_read(name, info, read)

    def fetch(self) -> None:
        wanted = [(name, box) for name, boxes in self._reads.items() for box in boxes]
        slices = [(name, [slice(*ends) for ends in box]) for name, box in wanted]
        fetched = self._source.fetch_slices(slices, as_torch=True)
        self._parts = {}
        for (name, box), part in zip(wanted, fetched, strict=True):
            self._parts.setdefault(name, {})[box] = part

    def apply(self) -> Any:
        """Run the loader, and return what it does. The fetched memory is then let go."""
        if self._parts is None:
            raise UsageError("there is nothing to apply: fetch() comes first, and serves once")
        fetched, self._parts = self._parts, None
        return self._load(self._tensors(fetched))

    def _tensors(self, fetched: dict[str, dict[Box, torch.Tensor]]) -> Iterator[tuple[str, Any]]:
        for name, info in self._source.tensors.items():
            parts = fetched.get(name, {})
            if _whole(info) in parts:
                yield name, parts[_whole(info)]
            else:
                yield name, Placeholder(_meta(info), partial(_look_up, name, info, parts), None)

    def _dry_run(self, model: Any) -> dict[str, set[Box]]:
        """The boxes that the loader reads of each tensor."""
        tensors, dry_run = self._source.tensors, DryRun(model)
        reads: dict[str, set[Box]] = {name: set() for name in tensors}
        kept: weakref.WeakValueDictionary[str, Reader] = weakref.WeakValueDictionary()
        latest = ""

        def placeholders() -> Iterator[tuple[str, torch.Tensor]]:
            nonlocal latest
            for name, info in tensors.items():
                latest = f" at or before {name!r}, of shape {info.shape}"
                kept[name] = read = partial(_record, info, reads[name])
                yield name, Placeholder(_meta(info), read, dry_run)

        with dry_run:
            try:
                self._load(placeholders())
            except Exception as error:
                if not dry_run.given_up:
                    cause = f"{type(error).__name__}: {str(error)[:500]}"
                    raise UsageError(f"the model's loader fails{latest} ({cause})") from error
            if kept:
                gc.collect()
            whole = set(kept)  # the loader has stored these, to read who knows what
        if dry_run.given_up:
            log.warning(
                "a dry run can't follow this loader, so whole tensors are fetched unchecked"
            )
        else:
            self.unwritten = dry_run.unwritten(model)
        return {
            name: {_whole(info)}
            if dry_run.given_up or name in whole or _count(reads[name]) >= math.prod(info.shape)
            else reads[name]
            for name, info in tensors.items()
        }

    def _check_own(self, model: Any) -> None:
        own = {
            name: TensorInfo(tuple(each.shape), str(each.dtype).removeprefix("torch."))
            for name, each in model.named_parameters()
        }
        for name in sorted(own.keys() | self._source.tensors.keys()):
            if (here := own.get(name, "missing")) != (
                there := self._source.tensors.get(name, "missing")
            ):
                raise UsageError(f"the models differ: {name!r} is {here} here, and {there} there")


def _copy_own(model: Any, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
    parameters = dict(model.named_parameters())
    for name, tensor in tensors:
        parameters[name].data.copy_(tensor)


def _check_all_read(name: str, info: TensorInfo, read: set[Box]) -> None:
    """Loaders pass over a name that they don't know, and narrow a tensor that is too large."""
    if not read and all(info.shape):
        raise UsageError(f"the model has no place for {name!r}")
    if (count := _count(read)) < math.prod(info.shape):
        raise UsageError(f"{name!r} has shape {info.shape}, and the model takes {count} values")


def _record(info: TensorInfo, reads: set[Box], view: torch.Tensor) -> torch.Tensor:
    reads.add(_box_of(view, info))
    return ones(view)


def _look_up(
    name: str, info: TensorInfo, parts: dict[Box, torch.Tensor], view: torch.Tensor
) -> torch.Tensor:
    """`view` as a view of the fetched part that holds it."""
    box = _box_of(view, info)
    if (part := parts.get(box)) is None:
        raise KVBusError(f"the loader reads a part of {name!r} that it did not in its dry run")
    strides, own = _strides(info.shape), _strides(tuple(part.shape))
    steps = list(view.stride())
    if own != strides:
        axes = {stride: axis for _, stride, axis in _moves(view, strides)}
        steps = [s // strides[axes[s]] * own[axes[s]] if s in axes else 0 for s in steps]
    corner = sum(start * stride for (start, _), stride in zip(box, strides, strict=True))
    return part.view(view.dtype).as_strided(view.shape, steps, view.storage_offset() - corner)


def _box_of(view: torch.Tensor, info: TensorInfo) -> Box:
    """The least box that holds `view`, if its axes follow the whole's. Otherwise whole rows."""
    shape = info.shape
    if not shape or view.element_size() != getattr(torch, info.dtype).itemsize:
        return _whole(info)
    strides, first = _strides(shape), int(view.storage_offset())
    moves = list(_moves(view, strides))
    starts = [first // stride % size for stride, size in zip(strides, shape, strict=True)]
    stops = [start + 1 for start in starts]
    for size, stride, axis in moves:
        stops[axis] += (size - 1) * stride // strides[axis]
    straight = all(stride % strides[axis] == 0 for _, stride, axis in moves)
    if straight and all(stop <= size for stop, size in zip(stops, shape, strict=True)):
        return tuple(zip(starts, stops, strict=True))
    last = first + sum((size - 1) * stride for size, stride, _ in moves)
    return ((starts[0], last // strides[0] + 1), *_whole(info)[1:])


def _moves(view: torch.Tensor, strides: list[int]) -> Iterator[tuple[int, int, int]]:
    """For each axis along which `view` moves: its size, its stride, and the whole's axis for it."""
    for size, stride in zip(view.shape, view.stride(), strict=True):
        if size > 1 and stride:
            yield size, stride, next(axis for axis, own in enumerate(strides) if own <= stride)


def _meta(info: TensorInfo) -> torch.Tensor:
    return torch.empty(info.shape, dtype=getattr(torch, info.dtype), device="meta")


def _whole(info: TensorInfo) -> Box:
    return tuple((0, size) for size in info.shape)


def _strides(shape: tuple[int, ...]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _count(boxes: Iterable[Box]) -> int:
    return sum(math.prod(stop - start for start, stop in box) for box in boxes)
