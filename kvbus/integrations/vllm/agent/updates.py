"""One worker's part in each kind of weights update. All of them end in vLLM's own reload."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
import torch
from safetensors import SafetensorError, safe_open
from vllm.model_executor.model_loader.weight_utils import filter_duplicate_safetensors_files

from kvbus import UsageError, control
from kvbus.integrations import loading
from kvbus.integrations.vllm.agent import parameters
from kvbus.integrations.vllm.agent.group import GlooGroup
from kvbus.integrations.vllm.agent.rehearsal import rehearse
from kvbus.weights import Source, TensorInfo

Tensors = Iterable[tuple[str, torch.Tensor]]


class Update:
    """New weights, in four steps of which only the last changes the model.

    `open` and `fetch` run on a thread while the model serves, and `check` and `apply` on the
    model's. No worker begins a step until all have finished the one before.

    Attributes:
        tensors: What `open` has found, by the names of a checkpoint.
        names_a_folder: Whether vLLM's configuration says afterwards where the weights came from.
    """

    format = None  # as for a `Source`, whose place this takes in a dry run
    names_a_folder = False

    def __init__(self, worker: Any) -> None:
        self._worker = worker
        self.tensors: dict[str, TensorInfo] = {}

    def open(self) -> None:
        pass

    def check(self) -> None:
        rehearse(self._worker, self)

    def fetch(self) -> None:
        pass

    def apply(self) -> None:
        raise NotImplementedError

    def close(self) -> None:
        pass


class FromFolder(Update):
    """A whole checkpoint on the worker's host. Only its headers are read beforehand."""

    def __init__(self, worker: Any, folder: str) -> None:
        super().__init__(worker)
        self._folder = folder
        self._files: list[str] = []
        # The loader of a server that started with no weights would read no folder.
        self.names_a_folder = worker.load_config.load_format != "dummy"

    def open(self) -> None:
        if not (files := sorted(map(str, Path(self._folder).glob("*.safetensors")))):
            raise UsageError(f"a worker's host has no safetensors files in {self._folder!r}")
        try:
            index = "model.safetensors.index.json"
            self._files = filter_duplicate_safetensors_files(files, self._folder, index)
            for name, file in self._entries():
                part = file.get_slice(name)
                shape = tuple(part.get_shape())
                self.tensors[name] = TensorInfo(shape, _dtype_of(part[:0] if shape else part[...]))
        except (OSError, SafetensorError) as error:
            raise UsageError(f"can't read the weights in {self._folder!r}: {error}") from None

    def check(self) -> None:
        rehearse(self._worker, self, whole=True)

    def apply(self) -> None:
        if self.names_a_folder:
            self._worker.reload_weights(weights_path=self._folder)
        else:
            self._worker.reload_weights((n, file.get_tensor(n)) for n, file in self._entries())

    def _entries(self) -> Iterator[tuple[str, Any]]:
        for path in self._files:
            with safe_open(path, "pt") as file:
                yield from ((name, file) for name in file.keys())  # noqa: SIM118 - it is no dict


class FromTensors(Update):
    """Whole tensors in host memory, which came in the command."""

    def __init__(self, worker: Any, tensors: dict[str, Any]) -> None:
        super().__init__(worker)
        given = msgspec.convert(tensors, dict[str, control.Tensor])
        self._held = {name: torch.from_numpy(tensor.numpy()) for name, tensor in given.items()}
        self.tensors = _info_of(self._held.items())

    def apply(self) -> None:
        self._worker.reload_weights(iter(self._held.items()))


class FromGroup(FromTensors):
    """They are received before they are checked, so that a refusal leaves no trainer waiting."""

    def __init__(self, worker: Any, group: GlooGroup, listed: Any, wait_s: float) -> None:
        super().__init__(worker, {})
        self._group = group
        self._deadline = time.monotonic() + wait_s
        self.tensors = _listed(listed["names"], listed["dtype_names"], listed["shapes"])

    def open(self) -> None:
        for name, info in self.tensors.items():
            left_s = max(self._deadline - time.monotonic(), 0.001)
            self._held[name] = self._group.receive(info.shape, info.dtype, left_s)


class FromTransfer(Update):
    """By vLLM's own weight transfer, which writes each tensor as it arrives."""

    def __init__(self, worker: Any, update_info: dict[str, Any]) -> None:
        super().__init__(worker)
        self._update_info = update_info
        try:
            typed = worker.weight_transfer_engine.parse_update_info(update_info)
        except ValueError as error:
            raise UsageError(str(error)) from None
        self.tensors = _listed(typed.names, typed.dtype_names, typed.shapes)

    def apply(self) -> None:
        self._worker.start_weight_update()
        self._worker.update_weights(self._update_info)
        self._worker.finish_weight_update()


class FromSource(Update):
    """From kvbus's data plane: this rank's shard of a checkpoint, or another server's same rank."""

    _source: Source | None = None
    _shard: loading.Update

    def __init__(self, worker: Any, name: str, wait_s: float, options: dict[str, Any]) -> None:
        super().__init__(worker)
        self._name = name
        self._options = {**options, "timeout": wait_s}
        self._own: dict[str, torch.Tensor] = {}
        try:
            form, rank, _ = parameters.form_and_rank(worker)
        except UsageError:
            return  # it takes only a checkpoint's tensors, and a Source says so
        self._options |= {"format": form, "rank": rank}

    def open(self) -> None:
        self._source = Source(self._name, **self._options)

    def check(self) -> None:
        assert self._source
        if not self._source.format:
            self._shard = rehearse(self._worker, self._source)
            return
        here, there = (
            _info_of(parameters.named(self._worker.get_model()).items()),
            self._source.tensors,
        )
        for name in sorted(here.keys() | there.keys()):
            if (ours := here.get(name, "missing")) != (theirs := there.get(name, "missing")):
                raise UsageError(f"the models differ: {name!r} is {ours} here, and {theirs} there")

    def fetch(self) -> None:
        assert self._source
        if self._source.format:
            self._own = self._source.fetch(as_torch=True)
        else:
            self._shard.fetch()

    def apply(self) -> None:
        if self._own:
            with torch.no_grad():
                self._worker.reload_weights(iter(self._own.items()), is_checkpoint_format=False)
        else:
            self._shard.apply()

    def close(self) -> None:
        if self._source:
            self._source.close()


KINDS: dict[str, Any] = {
    "folder": FromFolder,
    "tensors": FromTensors,
    "group": FromGroup,
    "transfer": FromTransfer,
    "source": FromSource,
}


def _listed(
    names: Sequence[str], dtypes: Sequence[str], shapes: Sequence[Sequence[int]]
) -> dict[str, TensorInfo]:
    for dtype in dtypes:
        if not isinstance(getattr(torch, dtype, None), torch.dtype):
            raise UsageError(f"torch has no dtype {dtype!r}")
    if len(set(names)) != len(names):
        raise UsageError("a tensor is named twice")
    infos = (TensorInfo(tuple(shape), dtype) for shape, dtype in zip(shapes, dtypes, strict=True))
    return dict(zip(names, infos, strict=True))


def _info_of(tensors: Tensors) -> dict[str, TensorInfo]:
    return {name: TensorInfo(tuple(each.shape), _dtype_of(each)) for name, each in tensors}


def _dtype_of(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")
