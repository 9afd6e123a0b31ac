"""What two pools must agree on. Each refusal names the field and both values."""

from __future__ import annotations

from collections.abc import Iterable

from kvbus.errors import ErrorCode, TransferError
from kvbus.layout import dtypes
from kvbus.layout.spec import KV, BufferSpec, PoolSpec


def refusal(message: str) -> TransferError:
    return TransferError(ErrorCode.INCOMPATIBLE, message)


def check_pools(prefill: PoolSpec, decode: PoolSpec) -> None:
    if not (_names_by_architecture(prefill, decode) or _names_by_architecture(decode, prefill)):
        _same("model", prefill.model, decode.model)
    for field in ("kinds", "dtype", "layers", "kv_heads", "head_dim"):
        _same(field, getattr(prefill, field), getattr(decode, field))
    ours, theirs = prefill.aux, decode.aux
    agree = all(
        a.item_bytes == b.item_bytes or left_out(a, b) for a, b in zip(ours, theirs, strict=False)
    )
    if ours and theirs and not (agree and len(ours) == len(theirs)):
        _same("aux_bytes", *([row.item_bytes for row in rows] for rows in (ours, theirs)))


def left_out(source: BufferSpec, target: BufferSpec) -> bool:
    """Whether two aux rows differ in size, and either side can do without."""
    return (source.optional or target.optional) and source.item_bytes != target.item_bytes


def check_layer_coverage(side: str, layers: int, stages: Iterable[range]) -> None:
    """The PP stages of one side must hold each of the model's layers exactly once."""
    held = [layer for stage in stages for layer in stage if layer < layers]
    if missing := set(range(layers)).difference(held):
        raise refusal(
            f"layers differ: the model has {spans(range(layers))}, "
            f"but {side} holds {spans(held)} and lacks {spans(missing)}"
        )
    if len(held) > layers:
        twice = [layer for layer in set(held) if held.count(layer) > 1]
        raise refusal(f"layers overlap: two PP stages of {side} both hold {spans(twice)}")


def check_buffers(source: BufferSpec, target: BufferSpec, page_sizes: tuple[int, int]) -> None:
    of = f" of {target}"
    _same("dtype" + of, source.dtype, target.dtype)
    _same("total_heads" + of, source.total_heads, target.total_heads)
    _same("the form" + of, _form(source), _form(target))
    _same("window" + of, source.window, target.window)
    if not target.splittable:
        _same(f"the head range of opaque {target}", source.head_range, target.head_range)
    if not target.per_token:
        if target.index == KV:
            _same(f"page_size, which opaque {target} can't convert,", *page_sizes)
        _same("the row count" + of, source.rows, target.rows)
    width = dtypes.width(target.dtype)
    _same("the item size" + of, source.item_bytes // width, target.item_bytes // width)


def spans(numbers: Iterable[int]) -> str:
    """Numbers as ranges, such as "0-3, 7"."""
    ranges: list[list[int]] = []
    for number in sorted(set(numbers)):
        if ranges and ranges[-1][1] == number - 1:
            ranges[-1][1] = number
        else:
            ranges.append([number, number])
    return ", ".join(f"{a}" if a == b else f"{a}-{b}" for a, b in ranges) or "none"


def _names_by_architecture(pool: PoolSpec, other: PoolSpec) -> bool:
    return other.architecture is not None and pool.model == other.architecture


def _form(buffer: BufferSpec) -> str:
    if buffer.per_token:
        return "rows of tokens"
    return "whole pages by head" if buffer.splittable else "whole opaque pages"


def _same(field: str, prefill: object, decode: object) -> None:
    if prefill != decode:
        raise refusal(f"{field} differs: prefill has {prefill!r}, decode has {decode!r}")
