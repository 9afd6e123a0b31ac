"""On a GPU whose work runs late: every wait is there, is needed, and is not on the engine."""

import ast
from pathlib import Path

import pytest

import kvbus
from tests.support.fleet import begin, fails, grid, hand_off, succeeds
from tests.support.layouts import ALL_STATE

pytestmark = pytest.mark.xdist_group("deferred")

SMALL = {"device_bytes": "16MiB"}
# 6 MiB in 100 pages: several blocks of each kind, and rows that straddle them.
LARGE = grid(layers=4, dim=250, page_size=4, pages=200)
BLOCKS = {"fast": True, "block_bytes": 1 << 20}


@pytest.mark.parametrize("seed", [0, 1, 2])
@pytest.mark.parametrize("transport", ["ipc", "direct", "shm", "tcp"])
def test_pages_arrive_whenever_the_work_runs(on_gpus, transport, seed):
    source = grid(tp=2, layers=4, dim=250, page_size=3, pages=150, extras=ALL_STATE)
    target = grid(layers=4, dim=250, page_size=8, pages=60, extras=ALL_STATE, form="fused")
    options = {"transports": [transport], "aux_over_shm": seed != 1, **SMALL}
    prefill, decode = on_gpus(source, target, {**BLOCKS, "seed": seed}, **options)
    hand_off(prefill, decode, 400, chunk_pages=100, prefix=5)
    assert prefill.misdeeds() == decode.misdeeds() == []


def large_room(transport, gpu=BLOCKS, **options):
    def scenario(start):
        hand_off(*start(LARGE, gpu, transports=[transport], **options), 400, chunk_pages=100)

    return scenario


def failed_launch(start):
    prefill, _ = start(grid(), {}, transports=["tcp"])
    assert prefill.work_left_by_an_error() == 0


def self_check(start):
    prefill, decode = start(grid(), {})
    hand_off(prefill, decode)
    assert decode.health()["links"][0]["passed_over"] == ""


# For each function that waits for the device, what goes wrong without that wait.
NEEDED_BY = {
    "read": large_room("ipc"),
    "write": large_room("ipc"),
    "pack": large_room("ipc"),
    "_unpack": large_room("ipc"),
    "unpack": large_room("direct"),
    "_block": large_room("tcp"),
    "_in_use": large_room("tcp"),
    "_launch": large_room("tcp", {"fast": True, "plan_bytes": 1024}),
    "_queuing": failed_launch,
    "checksum": self_check,
    "_transfer": self_check,
    "_download": self_check,
}


def waits():
    """Each call of `Work.finish`, as its function's name and its place."""
    for path in sorted(Path(kvbus.__file__).with_name("transport").rglob("*.py")):
        found = {}
        for function in ast.walk(ast.parse(path.read_text())):  # inner ones come later
            for node in ast.walk(function) if isinstance(function, ast.FunctionDef) else ():
                if isinstance(node, ast.Attribute) and node.attr in ("finish", "synchronize"):
                    found[node.end_lineno] = function.name
        yield from ((name, [str(path), line]) for line, name in found.items() if name != "finish")


def test_the_table_names_every_wait():
    assert sorted(name for name, _ in waits()) == sorted(NEEDED_BY)


@pytest.mark.parametrize(("name", "place"), list(waits()), ids=[name for name, _ in waits()])
def test_taking_out_any_one_wait_fails(on_gpus, name, place):
    def start(skipped):
        def both(shapes, gpu, **options):
            return on_gpus(shapes, shapes, {**gpu, "without_wait": skipped}, **SMALL, **options)

        return both

    NEEDED_BY[name](start(None))
    with pytest.raises((AssertionError, kvbus.KVBusError)):
        NEEDED_BY[name](start(place))


@pytest.mark.parametrize("how", ["ready", "list", "nothing"])
@pytest.mark.parametrize("late", ["prefill", "decode"])
def test_no_byte_moves_before_the_engines_queued_kernels(on_gpus, late, how):
    """Only `ready` or a list on the GPU holds a room back. With neither, the bytes are wrong."""
    prefill, decode = on_gpus(**SMALL)
    hand_off(prefill, decode)
    prefill.open(1)
    decode.open(1, "p0")
    decode.wipe()
    decode.init_behind_kernels(1, 36, how if late == "decode" else "ready")
    prefill.send_behind_kernels(1, 36, how if late == "prefill" else "ready")
    slow, prompt = (prefill, decode) if late == "prefill" else (decode, prefill)
    prompt.run_engine()
    if how == "nothing":
        decode.reach(1, "Success")
        slow.run_engine()
        assert decode.wrong()
        return
    slow.await_polls(20)
    assert decode.outcomes(1)[0]["bytes"] == 0
    slow.run_engine()
    succeeds(prefill, decode, 1)
    assert prefill.misdeeds() == decode.misdeeds() == []


@pytest.mark.parametrize(
    ("side", "pages", "words"),
    [(0, [3, 64], "64 is out of range"), (1, [3, -1], "-1 is out"), (1, [5, 5], "listed twice")],
)
def test_a_wrong_list_on_the_gpu_fails_its_room_on_both_sides(on_gpus, side, pages, words):
    hosts = prefill, decode = on_gpus(**SMALL)
    prefill.open(1)
    decode.open(1, "p0")
    for number, host in enumerate(hosts):
        host.give_list(1, pages if number == side else [1, 2])
        host.run_engine()
    fails(1, "bad_indices", [words], prefill, decode)
    assert decode.wrong() == []
    succeeds(prefill, decode, begin(prefill, decode))
