"""A short name for the weights in a folder, which tells one fine-tune or LoRA from another."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from kvbus.errors import UsageError, describe

# A large model has 100,000 tensors, and may lie on a network disk.
_TENSORS = 1024
_SAMPLE_BYTES = 4096
_HEADER_BYTES = 100 << 20  # the limit that safetensors sets


class _Entry(msgspec.Struct):
    """One tensor in a safetensors header. Its offsets count from the header's end."""

    dtype: str
    shape: list[int]
    data_offsets: tuple[int, int]


class _LoraScale(msgspec.Struct):
    """The settings in peft's adapter_config.json that change what the same tensors compute."""

    lora_alpha: float = 0.0
    use_rslora: bool = False
    alpha_pattern: dict[str, float] | None = None


class _Stored(NamedTuple):
    """A tensor's name and form, and where its bytes lie."""

    name: str
    form: str
    file: Path
    start: int
    size: int


def fingerprint(folder: str | os.PathLike[str]) -> str:
    """16 hexadecimal digits for the safetensors files of a model or a LoRA in `folder`.

    They depend on the tensors alone, and not on the folder's name or how it is sharded. Only 4 KiB
    from the middle of up to 1,024 tensors are read. Training changes those, but an edit of a few
    values may not.
    """
    digest = hashlib.sha256()
    try:
        tensors = sorted(t for file in Path(folder).glob("*.safetensors") for t in _list(file))
        if not tensors:
            raise ValueError("it has no tensors in .safetensors files")
        count = min(len(tensors), _TENSORS)
        for number in range(count):
            tensor = tensors[number * len(tensors) // count]
            digest.update(f"{tensor.name} {tensor.form}".encode() + _sample(tensor))
        if (settings := Path(folder, "adapter_config.json")).exists():
            scale = msgspec.json.decode(settings.read_bytes(), type=_LoraScale)
            patterns = sorted((scale.alpha_pattern or {}).items())
            digest.update(msgspec.json.encode((scale.lora_alpha, scale.use_rslora, patterns)))
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise UsageError(f"can't fingerprint {str(folder)!r}: {describe(error)}") from None
    return digest.hexdigest()[:16]


def _list(file: Path) -> Iterator[_Stored]:
    with file.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        if length > _HEADER_BYTES:
            raise ValueError(f"{file.name} is not in the safetensors format")
        header = msgspec.json.decode(stream.read(length), type=dict[str, msgspec.Raw])
    header.pop("__metadata__", None)
    for name, raw in header.items():
        entry = msgspec.json.decode(raw, type=_Entry)
        start, end = entry.data_offsets
        yield _Stored(name, f"{entry.dtype}{entry.shape}", file, 8 + length + start, end - start)


def _sample(tensor: _Stored) -> bytes:
    with tensor.file.open("rb", buffering=0) as stream:
        size = max(0, min(tensor.size, _SAMPLE_BYTES))
        stream.seek(tensor.start + (tensor.size - size) // 2)
        return stream.read(size)
