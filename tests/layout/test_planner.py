"""The planner and the move arithmetic against a per-element oracle."""

import sys
from collections import Counter
from contextlib import nullcontext

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

import kvbus
from kvbus.layout.moves import Sections
from kvbus.layout.planner import plan
from kvbus.protocol.inputs import Target
from kvbus.transport import Spans, copy
from tests.support.fleet import grid
from tests.support.oracle import Bank, Shape


@st.composite
def sides(draw):
    layers = draw(st.integers(1, 4))
    extras = draw(st.lists(st.sampled_from(["scales", "window", "index", "mamba"]), unique=True))
    shared = {"layers": layers, "heads": draw(st.integers(0, 7)), "dim": 2, "pages": 24}

    def side():
        cuts = sorted(draw(st.sets(st.integers(1, layers), max_size=2)) | {0, layers})
        stages = list(map(list, zip(cuts, cuts[1:], strict=False)))  # noqa: RUF007
        forms = ["wrapped", "head-major", "fused", "one-storage", "transposed"]
        form = draw(st.sampled_from(forms + ["rows with parts"] * bool(shared["heads"])))
        own = {"form": form, "page_size": draw(st.integers(1, 9)), "stages": stages}
        shapes = grid(tp=draw(st.integers(1, 5)), pp=len(stages), extras=extras, **shared, **own)
        return [Bank(Shape(**shape)) for shape in shapes]

    return side(), side()


def addresses(span):
    """Every byte of a span, one at a time."""
    for address, page_stride, row_stride, head_stride, heads, item_bytes in span.table.tolist():
        for row in range(span.first_row, span.first_row + span.rows):
            page, in_page = divmod(row, span.page_rows)
            at = address + int(span.pages[page]) * page_stride + in_page * row_stride
            for head in range(heads):
                yield from range(at + head * head_stride, at + head * head_stride + item_bytes)


@settings(max_examples=120)
@given(sides(), st.integers(1, 24), st.integers(0, 24), st.integers(1, 5))
def test_each_destination_byte_is_written_once_and_rightly(banks, tokens, prefix, chunk_pages):
    prefix = min(prefix, tokens)
    sources = {bank.pool.spec.position.seat: bank for bank in banks[0]}
    heard = set()
    for target in banks[1]:
        wanted = {k: np.array(v) for k, v in {**target.lists_for(tokens, 1), "aux": [3]}.items()}
        target.expect(7, wanted, tokens, 3, prefix)
        writes = Counter()
        shares = plan({seat: bank.pool.spec for seat, bank in sources.items()}, target.pool.spec)
        heard |= shares.keys()
        for seat, routes in shares.items():
            source = sources[seat]
            held = {k: np.array(v) for k, v in {**source.lists_for(tokens, 2), "aux": [5]}.items()}
            source.fill(7, held, tokens, 5 if source.shape.pp == source.shape.pp_size - 1 else None)
            sections = Sections(source.pool.spec, target.pool.spec, routes)
            request = Target(wanted, range(prefix, tokens), False)
            moves = [*sections.state(tokens, {k: len(v) for k, v in held.items()}, request)]
            moves += sections.aux
            step = chunk_pages * source.shape.page_size
            for start in range(0, tokens, step):
                chunk = range(max(start, prefix), min(start + step, tokens))
                moves += sections.kv(chunk, source.pool.layers, 0)
            here = Spans(sections, source.pool.addresses, source=True)
            there = Spans(sections, target.pool.addresses, source=False)
            for move in (part for whole in moves for part in sections.split(whole, 300)):
                index = sections.all[move.section].index
                span = there.of(move, wanted[index])
                copy.copy(span, here.of(move, held[index]), 0, sections.nbytes(move))
                writes.update(addresses(span))
        assert target.wrong() == []
        assert set(writes.values()) == {1}
    assert heard == sources.keys(), "a prefill rank would never hear of the room"


@given(rows=st.integers(1, 40), max_bytes=st.integers(1, 3000), first=st.integers(0, 5))
def test_a_split_covers_a_move_once_and_cuts_rows_only_where_it_must(rows, max_bytes, first):
    spec = Bank(Shape(layers=3, heads=2, dim=2, extras=["scales"])).pool.spec
    sections = Sections(spec, spec, plan({(0, 0): spec}, spec)[0, 0])
    whole = next(sections.kv(range(3, 3 + rows), spec.layer_range, 0))._replace(first_route=first)

    def cells(move):
        routes = range(move.first_route, move.end_route)
        return [
            (r, move.source_row + n, move.target_row + n) for r in routes for n in range(move.rows)
        ]

    parts = list(sections.split(whole, max_bytes))
    assert sorted(cell for part in parts for cell in cells(part)) == cells(whole)
    for part in parts:
        assert sections.nbytes(part) <= max_bytes or len(cells(part)) == 1
        assert part.rows == rows or sections.nbytes(part._replace(rows=rows)) > max_bytes


def test_replicas_share_the_load_across_decode_dp_ranks():
    def specs(**sizes):
        return [Bank(Shape(**shape)).pool.spec for shape in grid(heads=0, **sizes)]

    prefill = {spec.position.seat: spec for spec in specs(tp=8)}
    served = Counter(
        seat for spec in specs(tp=2, dp=4) for seat, routes in plan(prefill, spec).items() if routes
    )
    assert served == dict.fromkeys(prefill, 1)


@pytest.mark.parametrize(("page_size", "kinds"), [(4, {"tiles", "0"}), (8, {"k", "v", "0"})])
def test_parts_move_only_where_the_whole_cannot(page_size, kinds):
    source, target = (
        Bank(Shape("tiles with parts", page_size=n)).pool.spec for n in (4, page_size)
    )
    assert {target.buffer(r.target).kind for r in plan({(0, 0): source}, target)[0, 0]} == kinds


@pytest.mark.parametrize("lacking", ["prefill", "decode"])
def test_half_of_the_parts_is_refused(lacking):
    whole, apart = (Bank(Shape(form)).pool.spec for form in ("rows with parts", "wrapped"))
    only_k = replace(apart, buffers=tuple(b for b in apart.buffers if b.kind != "v"))
    source, target = (only_k, whole) if lacking == "prefill" else (whole, only_k)
    with pytest.raises(kvbus.TransferError, match=f"buffers differ: .*{lacking} has none"):
        plan({(0, 0): source}, target)


def test_a_peer_cannot_place_a_part_outside_its_buffer():
    spec = Bank(Shape("tiles with parts")).pool.spec
    sent = msgspec.to_builtins(spec)
    for within in ([0, spec.parts[1].within[1] + 1], [len(spec.buffers), 0], None):
        sent["parts"][1]["within"] = within
        with pytest.raises(msgspec.ValidationError, match="outside its buffer"):
            msgspec.convert(sent, type(spec))


@pytest.mark.parametrize(
    ("names", "pairs"),
    [
        ([("llama", None), ("smol", "llama")], True),
        ([("smol", "llama"), ("llama", None)], True),
        ([("smol", "llama"), ("tuned", "llama")], False),
        ([(None, None), ("smol", None)], False),
    ],
)
def test_a_model_may_be_named_by_the_peers_architecture(names, pairs):
    spec = Bank(Shape()).pool.spec
    source, target = (replace(spec, model=name, architecture=kind) for name, kind in names)
    with nullcontext() if pairs else pytest.raises(kvbus.TransferError, match="model differs"):
        assert plan({(0, 0): source}, target)[0, 0]


def test_python_work_for_a_chunk_does_not_grow_with_tokens_or_layers():
    def lines_run(layers, tokens):
        shape = {"layers": layers, "page_size": 1, "pages": 1}
        source, target = (Bank(Shape(**shape, tp_size=size)).pool for size in (2, 1))
        other = Bank(Shape(**shape, tp=1, tp_size=2)).pool
        routes = plan({(0, 0): source.spec, (0, 1): other.spec}, target.spec)[0, 0]
        assert len(routes) == 2 * layers + 1
        sections = Sections(source.spec, target.spec, routes)
        spans, pages, count = Spans(sections, source.addresses, source=True), np.arange(tokens), [0]

        def trace(*_):
            count[0] += 1
            return trace

        sys.settrace(trace)
        try:
            made = [spans.of(move, pages) for move in sections.kv(range(tokens), source.layers, 0)]
        finally:
            sys.settrace(None)
        assert len(made) == 1
        return count[0]

    assert lines_run(1, 10) == lines_run(80, 100_000)
