"""Pairs of prefill and decode layouts, which every transport must convert between."""

from tests.support.fleet import grid

ALL_STATE = ["scales", "window", "index", "mamba"]

PAIRS = {
    "equal ranks": (grid(), grid()),
    "wrapped to allocated": (grid(form="wrapped"), grid()),
    "allocated to raw pointers": (grid(), grid(form="raw")),
    "TP2 to TP3": (grid(tp=2, heads=6), grid(tp=3, heads=6)),
    "heads that no TP divides": (grid(tp=3, heads=7), grid(tp=2, heads=7)),
    "more ranks than heads, unevenly": (grid(tp=5, heads=2), grid(tp=3, heads=2)),
    "MLA TP4 to TP2": (grid(tp=4, heads=0), grid(tp=2, heads=0)),
    "MLA TP1 to TP4": (grid(heads=0), grid(tp=4, heads=0)),
    "PP3 to PP2": (grid(pp=3, layers=7), grid(pp=2, layers=7)),
    "uneven stages and TP": (
        grid(pp=2, tp=2, layers=6, stages=[[0, 1], [1, 6]]),
        grid(pp=3, layers=6, stages=[[0, 4], [4, 5], [5, 6]]),
    ),
    "draft layer on prefill only": (grid(draft_layers=1), grid()),
    "draft layers on both": (grid(pp=2, draft_layers=2), grid(draft_layers=2)),
    "pages of 1 to 16": (grid(page_size=1), grid(page_size=16)),
    "pages of 16 to 1": (grid(page_size=16), grid(page_size=1)),
    "pages of 3 to 7": (grid(page_size=3, form="wrapped"), grid(page_size=7)),
    "head-major to token-major": (grid(form="head-major", tp=2), grid()),
    "head-major on both": (grid(form="head-major"), grid(form="head-major", tp=2, page_size=6)),
    "fused to apart": (grid(form="fused"), grid(tp=2)),
    "one storage to fused": (grid(form="one-storage"), grid(form="fused")),
    "transposed to allocated": (grid(form="transposed", tp=2, page_size=6), grid()),
    "allocated to tiles": (grid(), grid(form="tiles with parts", tp=2, page_size=2)),
    "tiles of 8 to 4": (
        grid(form="tiles with parts", page_size=8),
        grid(form="tiles with parts"),
    ),
    "tiles to rows": (grid(form="tiles with parts", tp=2), grid(form="rows with parts")),
    "FP8 with scales": (
        grid(form="wrapped", dtype="float8_e4m3fn", extras=["scales"], tp=4),
        grid(form="head-major", dtype="float8_e4m3fn", extras=["scales"], page_size=2),
    ),
    "FP4 with scales": (
        grid(form="wrapped", dtype="float4_e2m1fn_x2", extras=["scales"]),
        grid(form="wrapped", dtype="float4_e2m1fn_x2", extras=["scales"], tp=2),
    ),
    "opaque pages": (grid(form="opaque", tp=2), grid(form="opaque", tp=2)),
    "opaque heads": (grid(form="opaque-heads"), grid(form="opaque-heads", tp=2)),
    "grouped state, TP1 to TP4": (
        grid(form="wrapped", extras=["mamba"]),
        grid(form="wrapped", extras=["mamba"], tp=4),
    ),
    "all state, and all sizes differ": (
        grid(form="wrapped", extras=ALL_STATE, tp=4, pp=2, page_size=3),
        grid(form="fused", extras=ALL_STATE, tp=2, page_size=8),
    ),
    "no aux": (grid(aux_slots=0), grid(aux_slots=0, form="wrapped")),
}
