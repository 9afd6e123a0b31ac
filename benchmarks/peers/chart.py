"""The results as one SVG: a panel of bars for each case."""

from __future__ import annotations

from collections.abc import Iterator

from benchmarks.peers.race import LABELS, Cell
from benchmarks.peers.report import Results

_LABEL_WIDTH, _PANEL_WIDTH, _VALUE_WIDTH = 200, 200, 48
_TOP, _ROW, _BAR, _GROUP_GAP = 58, 21, 15, 14
_OVER_TCP = ("kvbus-tcp", "nixl-tcp", "mooncake-tcp", "stream")
_COLOURS = {"kvbus": "#1769c4", "nixl": "#e08a1e", "mooncake": "#e08a1e"}
_LIMIT_COLOUR = "#a9b0b8"


def svg(results: Results, memory: str) -> str:
    names = list(next(iter(results.values())))
    tops = {
        name: _TOP + row * _ROW + _GROUP_GAP * (name in _OVER_TCP) for row, name in enumerate(names)
    }
    width, height = _LABEL_WIDTH + _PANEL_WIDTH * len(results), max(tops.values()) + _ROW + 8
    fastest = max(cell["gb_per_s"] for cells in results.values() for cell in cells.values())
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12">',
        f'<rect width="{width}" height="{height}" fill="white"/>',
        _text(10, 20, f"Median GB/s, {memory} on one host", 'font-weight="bold"'),
        *(_text(10, top + 12, LABELS[name]) for name, top in tops.items()),
    ]
    for column, (case, cells) in enumerate(results.items()):
        parts += _panel(case, cells, _LABEL_WIDTH + column * _PANEL_WIDTH, tops, fastest)
    return "\n".join([*parts, "</svg>\n"])


def _panel(
    case: str, cells: dict[str, Cell], left: int, tops: dict[str, int], fastest: float
) -> Iterator[str]:
    fragment = next(iter(cells.values()))["piece_bytes"]
    size = f"{fragment // 1024} KiB" if fragment >= 1024 else f"{fragment} B"
    yield _text(left, _TOP - 10, f"{case}: fragments of {size}", 'font-weight="bold"')
    for name, cell in cells.items():
        length = max(1, round(cell["gb_per_s"] / fastest * (_PANEL_WIDTH - _VALUE_WIDTH)))
        colour = _COLOURS.get(name.partition("-")[0], _LIMIT_COLOUR)
        top = tops[name]
        yield f'<rect x="{left}" y="{top}" width="{length}" height="{_BAR}" fill="{colour}"/>'
        digits = 1 if cell["gb_per_s"] >= 1 else 2 if cell["gb_per_s"] >= 0.1 else 3
        yield _text(left + length + 4, top + 12, f"{cell['gb_per_s']:.{digits}f}")


def _text(x: int, y: int, words: str, style: str = "") -> str:
    return f'<text x="{x}" y="{y}" fill="#1f2328" {style}>{words}</text>'
