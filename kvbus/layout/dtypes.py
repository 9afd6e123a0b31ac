"""Element types by name, including those that NumPy lacks."""

from __future__ import annotations

from typing import Any

import numpy as np

from kvbus.errors import UsageError

_WIDTHS = {
    **dict.fromkeys(["float64", "int64", "uint64"], 8),
    **dict.fromkeys(["float32", "int32", "uint32"], 4),
    **dict.fromkeys(["float16", "bfloat16", "int16", "uint16"], 2),
    **dict.fromkeys(["int8", "uint8", "bool", "float4_e2m1fn_x2", "float8_e8m0fnu"], 1),
    **dict.fromkeys(["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"], 1),
}
_SPELLINGS = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32"}


def name_of(dtype: Any) -> str:
    """The canonical name of a dtype given as a string, or as NumPy's or torch's own object."""
    name = str(np.dtype(dtype) if isinstance(dtype, type) else dtype).removeprefix("torch.")
    name = _SPELLINGS.get(name, name)
    if name not in _WIDTHS:
        raise UsageError(f"unknown dtype {name!r}; kvbus knows {', '.join(sorted(_WIDTHS))}")
    return name


def width(name: str) -> int:
    return _WIDTHS[name]


def storage(name: str) -> np.dtype[Any]:
    """The NumPy type that holds `name`: itself, or unsigned integers of its width."""
    foreign = name.startswith(("bfloat", "float8", "float4"))
    return np.dtype(f"u{width(name)}" if foreign else name)


def can_hold(stored: str, meant: str) -> bool:
    """Whether an array of `stored` may stand for `meant`: the same, or raw bits of a float."""
    raw_bits = "int" in stored and "float" in meant and width(stored) == width(meant)
    return stored == meant or raw_bits
