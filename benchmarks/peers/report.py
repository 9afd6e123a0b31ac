"""The results as Markdown tables."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from benchmarks import markdown_table
from benchmarks.peers.race import LABELS, Cell

Results = dict[str, dict[str, Cell]]  # by case, then by contender

_COMPARED = (
    ("kvbus-shm", "nixl-host"),
    ("kvbus-wrapped", "nixl-host"),
    ("kvbus-tcp", "nixl-tcp"),
    ("kvbus-tcp", "mooncake-tcp"),
    ("kvbus-shm", "memcpy"),
    ("kvbus-tcp", "stream"),
    ("kvbus-ipc", "nixl-device"),
)
# Of a contiguous copy's rate. Below it, NIXL's large fragments are not going from GPU to GPU.
_SOUND_CONTROL = 0.1


def ratios(results: Results) -> list[dict[str, Any]]:
    found = []
    for ours, theirs in _COMPARED:
        for case, cells in results.items():
            if ours in cells and theirs in cells:
                ratio = cells[ours]["gb_per_s"] / cells[theirs]["gb_per_s"]
                found.append({"case": case, "of": ours, "over": theirs, "ratio": ratio})
    return found


def paragraphs(results: Results, tokens: int) -> Iterator[str]:
    yield _figures(results, "GB/s: median (slowest to fastest)", _speed)
    yield _figures(results, "CPU seconds for each GB", lambda cell: f"{cell['cpu_s_per_gb']:.3g}")
    rows: dict[str, list[str]] = {}
    for each in ratios(results):
        name = f"{LABELS[each['of']]} over {LABELS[each['over']]}"
        rows.setdefault(name, []).append(f"{each['ratio']:.2f}")
    if rows:
        heading = ["Ratio of medians", *results]
        yield markdown_table(heading, ([name, *row] for name, row in rows.items()))
    for case, cells in results.items():
        control, limit = cells.get("nixl-layers"), cells.get("device-copy")
        if control and limit and control["gb_per_s"] < _SOUND_CONTROL * limit["gb_per_s"]:
            yield (
                f"{case}: DON'T QUOTE THE RATIO. NIXL is slow even with whole layers, so UCX may "
                "not be using CUDA IPC. UCX_PROTO_INFO=y shows what it chose."
            )
        for name, cell in cells.items():
            if "settings" in cell:
                yield f"{case}, {LABELS[name]}: {_choice(cell, tokens)}"


def _figures(results: Results, title: str, show: Any) -> str:
    names = next(iter(results.values()))
    rows = ([LABELS[name], *(show(cells[name]) for cells in results.values())] for name in names)
    return markdown_table([title, *results], rows)


def _speed(cell: Cell) -> str:
    each = cell["each_gb_per_s"]
    return f"{cell['gb_per_s']:.3g} ({min(each):.3g} to {max(each):.3g})"


def _choice(cell: Cell, tokens: int) -> str:
    settings = {**cell["settings"], **cell["settings"]["environment"]}
    del settings["environment"]
    text = f"best of {len(cell['trials'])} trials: "
    text += " ".join(f"{name}={value}" for name, value in settings.items()) + "."
    if failed := sum("error" in trial for trial in cell["trials"]):
        text += f" {failed} of the trials failed."
    if cell["tokens"] < tokens:
        text += f" To save time, its rooms had {cell['tokens']} tokens and not {tokens}."
    return text
