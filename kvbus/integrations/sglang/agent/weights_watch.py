"""Keeps a rank's `weights_version` true, whichever way its weights are changed.

The version is set on the scheduler's thread, in the step that changes the weights, so no request
can run in between. That needs no agent. An update that names no version gets one from its content:
two servers pair after the same update, and never after different ones, as they would by counting.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from sglang.srt.managers import io_struct

from kvbus import UsageError
from kvbus.integrations import origin
from kvbus.integrations.sglang.backend import Manager
from kvbus.integrations.sglang.hooks import after

log = logging.getLogger("kvbus")

# What an update did to a rank's weights. "unseen" is a session in which SGLang loaded nothing: its
# trainer has written straight to the GPU's memory, if it has written at all.
Change = Literal["none", "whole", "partial", "unseen"]

_SAMPLE_VALUES = 2048
_ROLLED_BACK = "Rolled back to original weights."
_LOADS = [
    "UpdateWeightFromDiskReqInput",
    "UpdateWeightsFromTensorReqInput",
    "UpdateWeightsFromDistributedReqInput",
    "UpdateWeightsFromIPCReqInput",
    "PluginWeightUpdateReqInput",  # since SGLang 1.0
]


@dataclass
class _Update:
    """One update so far: a single request, or all of those between a session's begin and end."""

    before: str | None  # the version
    model: str | None  # the fingerprint, if the weights were a folder's
    named: str | None = None
    folder: str | None = None
    samples: dict[str, bytes] = field(default_factory=dict)  # a digest of each tensor
    requests: int = 0
    written: bool = False
    failed: bool = False

    @property
    def change(self) -> Change:
        if self.failed:
            return "partial" if self.written else "none"
        return "whole" if self.requests else "unseen"


class WeightsWatch:
    """Stands between a scheduler and its handlers of the requests that concern the weights."""

    def __init__(self, manager: Manager) -> None:
        self._manager = manager
        self._scheduler = manager.scheduler
        self._dispatch = self._scheduler._request_dispatcher
        self._session: _Update | None = None
        self._change: Change = "none"
        self._loaded = False
        self._as_on_disk = True  # the weights are those of the folder that SGLang rolls back to
        self._unflushed = 0  # updates since the prefix cache could last be dropped
        # Only this call says that weights have loaded: SGLang also fails an update that has
        # worked, if it then can't flush its cache.
        after(self._scheduler, "record_weight_version_change", self._note_loaded)

    def handlers(self) -> dict[type, Callable[[Any], Any]]:
        return {
            **{getattr(io_struct, name): self._load for name in _LOADS if hasattr(io_struct, name)},
            io_struct.BeginWeightUpdateReqInput: self._begin,
            io_struct.EndWeightUpdateReqInput: self._end,
            io_struct.UpdateWeightVersionReqInput: self._rename,
            io_struct.CheckWeightsReqInput: self._check,
            io_struct.TokenizedGenerateReqInput: self._generate,
            io_struct.BatchTokenizedGenerateReqInput: self._generate,
        }

    # ---- For the front end, and for DataPlane ----

    def take_change(self) -> tuple[Change, str | None]:
        """What the last update did, unless that was asked before, and the version now."""
        change, self._change = self._change, "none"
        return change, self._manager.bus.weights_version

    def set_version(self, version: str | None) -> None:
        try:
            self._manager.bus.weights_version = version
        except UsageError:  # SGLang takes any text, of any length
            self._manager.bus.weights_version = digest(version)

    def lose_weights(self) -> None:
        """Their memory was released, and what is there now is of no use."""
        self.set_version(self._unpaired("released"))

    @contextlib.contextmanager
    def writing(self, version: str | None) -> Iterator[None]:
        """For weights that kvbus itself writes during the block."""
        try:
            yield
        except BaseException:
            self._record("partial", self._unpaired("mixed"))
            raise
        self._record("whole", version)

    # ---- SGLang's requests ----

    def _load(self, request: Any) -> Any:
        update = self._session or self._new_update()
        folder = getattr(request, "model_path", None)
        # A plugin's transport may write to the parameters with no loader.
        written = hasattr(request, "handler") and self._session is not None

        def note(name: str, tensor: torch.Tensor) -> None:
            nonlocal written
            written = True
            if request.weight_version is None and folder is None:
                update.samples[name] = _sample(tensor)

        self._loaded = False
        with _watching_loader(self._scheduler.tp_worker.model_runner.model, note):
            output = self._dispatch(request)
        if output.message.endswith(_ROLLED_BACK) and self._as_on_disk and not self._session:
            written = False
        update.requests += 1
        update.written |= written or self._loaded
        update.failed |= not self._loaded
        update.named, update.folder = request.weight_version or update.named, folder
        if update is not self._session:
            self._finish(update)
        return output

    def _begin(self, request: Any) -> Any:
        output = self._dispatch(request)
        if output.success:
            self._session = self._new_update()
            self.set_version(self._unpaired("updating"))  # SGLang runs requests between buckets
        return output

    def _end(self, request: Any) -> Any:
        output = self._dispatch(request)
        if update := self._session:
            self._session = None
            update.failed |= not output.success
            self._finish(update)
        return output

    def _rename(self, request: Any) -> Any:
        if self._session:
            self._session.named = request.new_version
        else:
            self.set_version(request.new_version)
        return self._dispatch(request)

    def _check(self, request: Any) -> Any:
        output = self._dispatch(request)
        if request.action == "reset_tensors":
            self._record("partial", self._unpaired("scrambled"))
        return output

    def _generate(self, request: Any) -> Any:
        """Hide the KV of other weights that a flush did not reach, by SGLang's own namespaces.

        That is in a cache that paused requests kept, or in storage, which other servers share.
        """
        version = self._manager.bus.weights_version
        if self._unflushed or (version and self._scheduler.enable_hicache_storage):
            for each in getattr(request, "batch", [request]):
                each.extra_key = f"{each.extra_key or ''}|weights {version} {self._unflushed}|"
        return self._dispatch(request)

    # ---- Steps ----

    def _new_update(self) -> _Update:
        return _Update(self._manager.bus.weights_version, self._manager.origins.model)

    def _note_loaded(self, *_: Any, **__: Any) -> None:
        self._loaded = True

    def _finish(self, update: _Update) -> None:
        if update.change == "none":
            self._change = "none"
            self.set_version(update.before)
        elif update.change == "partial":
            log.error("an update has failed halfway, and left this rank with mixed weights")
            self._record("partial", self._unpaired("mixed"))
        else:
            self._record(update.change, update.named or self._by_content(update), update.folder)

    def _by_content(self, update: _Update) -> str:
        if update.folder is not None:
            return origin.of_weights(update.folder, self._unpaired("unnamed"))
        if update.samples:  # they may be only some of the tensors, so what was there counts too
            return digest(update.before or update.model, *sorted(update.samples.items()))
        log.warning("kvbus can't tell what this update wrote: name it by /update_weight_version")
        return self._unpaired("unnamed")

    def _record(self, change: Change, version: str | None, folder: str | None = None) -> None:
        self._change = change
        self.set_version(version)
        self._as_on_disk = folder is not None
        if folder is None:
            self._manager.origins.forget_model()
        flushed = self._scheduler.flush_cache(empty_cache=False)
        self._unflushed = 0 if flushed else self._unflushed + 1

    def _unpaired(self, word: str) -> str:
        """A version that this server's ranks share, and that no server of the other role has."""
        bus = self._manager.bus
        return f"{word}-{digest(bus.role, bus.name, bus.weights_version)}"


def digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]


def _sample(tensor: torch.Tensor) -> bytes:
    """Like `kvbus.fingerprint`, it reads only the middle, which training changes."""
    first = max(0, (tensor.numel() - _SAMPLE_VALUES) // 2)
    middle = tensor.detach().reshape(-1)[first : first + _SAMPLE_VALUES].contiguous()
    return hashlib.sha256(middle.view(torch.uint8).cpu().numpy().tobytes()).digest()


@contextlib.contextmanager
def _watching_loader(model: Any, note: Callable[[str, torch.Tensor], None]) -> Iterator[None]:
    """During the block, call `note` with each tensor on its way into `model.load_weights`."""
    load, own = model.load_weights, "load_weights" in vars(model)

    def noted(tensors: Iterable[Any]) -> Iterator[Any]:
        for pair in tensors:
            note(*pair)
            yield pair

    @functools.wraps(load)
    def watched(tensors: Iterable[Any], *args: Any, **kwargs: Any) -> Any:
        # A loader may go through a list twice.
        return load(
            noted(tensors) if isinstance(tensors, Iterator) else list(noted(tensors)),
            *args,
            **kwargs,
        )

    model.load_weights = watched
    try:
        yield
    finally:
        if own:
            model.load_weights = load
        else:
            del model.load_weights
