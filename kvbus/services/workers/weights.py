"""Reading, checking and parking a worker's weights. These calls block."""

from __future__ import annotations

import hashlib
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from kvbus import KVBusError, UsageError, weights
from kvbus.errors import hint
from kvbus.services.workers.model import Model, Weights


def named(weights: Mapping[str, Any], name: str) -> Any:
    if name not in weights:
        raise UsageError(f"the model has no weight {name!r}{hint(name, weights)}")
    return weights[name]


def from_folder(model: Model, folder: str) -> Weights:
    if not Path(folder).is_dir():
        raise UsageError(f"there is no folder {folder!r} on this worker's host")
    new = model.read_weights(folder)
    for name in sorted(model.parameters().keys() - new.keys()):
        raise UsageError(f"{folder!r} has no weight {name!r}")
    return checked(model, new)


def from_source(model: Model, source: weights.Source) -> Weights:
    _check_shapes(model, source.tensors)  # before a byte moves
    in_numpy = {info.dtype for info in source.tensors.values()} <= {"float16", "float32", "float64"}
    return checked(model, source.fetch(as_torch=not in_numpy))


def checked(model: Model, given: Mapping[str, Any]) -> Weights:
    """Arrays or tensors as an update that can't stop halfway, under the model's own names."""
    _check_shapes(model, given)
    new: dict[str, Any] = {}
    for name, weight in given.items():
        if not isinstance(weight, np.ndarray):
            weight = (weight.float() if weight.is_floating_point() else weight).cpu().numpy()
        if weight.dtype.kind == "f":
            with np.errstate(over="ignore"):
                weight = weight.astype(np.float32, copy=False)
        if weight.dtype != np.float32 or not np.isfinite(weight).all():
            raise UsageError(f"weight {name!r} must hold finite floating-point numbers")
        own = model.tied.get(name, name)
        if own in new and not np.array_equal(new[own], weight):
            raise UsageError(f"this model ties {own!r} to another weight, and the two differ")
        new[own] = weight
    return new


def checksum(model: Model, finite: bool = True) -> str:
    digest = hashlib.sha256()
    for name in sorted(weights := model.weights()):
        weight = weights[name]
        if finite and not np.isfinite(weight).all():
            raise KVBusError(f"weight {name!r} holds a NaN or an infinity")
        digest.update(name.encode())
        digest.update(np.ascontiguousarray(weight).data)
    return digest.hexdigest()


def digests(model: Model) -> dict[str, bytes]:
    """A snapshot to compare with later, at no cost in memory."""
    return {
        name: hashlib.sha256(np.ascontiguousarray(weight).data).digest()
        for name, weight in model.weights().items()
    }


def scramble(model: Model) -> None:
    random = np.random.default_rng()
    for name, weight in model.parameters().items():
        model.write_weights({name: random.random(tuple(weight.shape), np.float32)})


def park(model: Model) -> None:
    """Move the weights to a nameless file, whose pages the system may take back at any time."""
    with tempfile.TemporaryFile() as file:
        offsets = {}
        for name, weight in model.weights().items():
            offsets[name] = file.tell()
            weight.tofile(file)
        mapped = np.memmap(file, np.uint8, "r+")
    for name, weight in list(model.parameters().items()):
        model.adopt_weight(name, np.ndarray(tuple(weight.shape), np.float32, mapped, offsets[name]))


def unpark(model: Model) -> None:
    for name, weight in model.weights().items():
        model.adopt_weight(name, np.array(weight))


def _check_shapes(model: Model, given: Mapping[str, Any]) -> None:
    if not given:
        raise UsageError("the update has no weights")
    for name, weight in given.items():
        shape = tuple(named(model.parameters(), model.tied.get(name, name)).shape)
        if tuple(weight.shape) != shape:
            raise UsageError(f"weight {name!r} has shape {shape}, not {tuple(weight.shape)}")
