"""The kernels against the C loop, and as machine code for each vendor."""

import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest

import kvbus
from kvbus.transport import copy
from kvbus.transport.copy.span import Span
from kvbus.transport.device import plans
from kvbus.transport.device.kernel_copier import KernelCopier
from kvbus.transport.device.pool_devices import PoolDevices
from tests.support.oracle import DEVICE


@pytest.fixture(scope="module")
def copier():
    layout = kvbus.KVLayout.mla(layers=1, latent_dim=8, dtype="uint8", page_size=1)
    devices = PoolDevices(kvbus.KVPool.allocate(layout, pages=1, device=DEVICE))
    assert isinstance(devices.pages, KernelCopier), devices.passed_over
    return devices.pages


def random_span(rng, most_rows):
    """Routes of any alignment and order of axes, as offsets, and the size of their memory."""
    rows, page_rows = int(rng.integers(1, most_rows)), int(rng.choice([1, 3, 16]))
    first = int(rng.integers(page_rows))
    count, table, size = -(-(first + rows) // page_rows), [], 0
    for _ in range(rng.integers(1, 5)):
        word = int(rng.choice([1, 2, 4, 8, 16, 16]))
        heads, item = int(rng.integers(1, 5)), word * int(rng.integers(1, 40))
        cell, stored = item + word * int(rng.integers(2)), heads + int(rng.integers(2))
        strides = (stored * cell, cell) if rng.integers(2) else (cell, page_rows * cell)
        table.append((size, page_rows * stored * cell, *strides, heads, item))
        size += -(-(count + 2) * page_rows * stored * cell // 16) * 16
    pages = rng.permutation(count + 2)[:count]
    return Span(np.array(table, np.int64), pages, page_rows, first, rows), size


def placed(span, address):
    return span._replace(table=span.table + np.array([address, 0, 0, 0, 0, 0]))


def transfer(device, target, source):
    device.copy(target.array, source.array)
    device.queued().finish()


@pytest.mark.gpu
@pytest.mark.parametrize("plan_bytes", [plans.PLAN_BYTES, 320], ids=["one plan", "several"])
@pytest.mark.parametrize("seed", range(12 if DEVICE == "cpu:0" else 200))
def test_random_ranges_of_random_spans_equal_the_c_loop(copier, monkeypatch, seed, plan_bytes):
    monkeypatch.setattr(plans, "PLAN_BYTES", plan_bytes)
    rng, device = np.random.default_rng(seed), copier.device
    span, size = random_span(rng, 120 if DEVICE == "cpu:0" else 3000)
    sizes = span.rows * span.table[:, 4] * span.table[:, 5]
    nbytes, step = int(sizes.sum()), int(rng.choice([1, 16]))
    start, stop = sorted(rng.choice(range(0, nbytes + 1, min(step, nbytes)), 2, False).tolist())
    host, pool = device.allocate_pinned(size), device.allocate(size)
    host.host_bytes[:] = rng.integers(256, size=size)
    transfer(device, pool, host)
    here, there = placed(span, host.address), placed(span, pool.address)

    expected, packed = np.empty(stop - start, np.uint8), device.allocate_pinned(stop - start)
    copy.copy(Span.window(expected, start), here, start, stop)
    copier.pack(there, start, packed).finish()
    assert np.array_equal(packed.host_bytes, expected)

    places = rng.integers(1 << 50, size=len(sizes)) * rng.choice([1, 4])
    sums = copy.checksum(here, np.stack((sizes, places), axis=1), 0, nbytes)
    assert copier.checksum(there, places, nbytes) == sums

    packed.host_bytes[:] = rng.integers(256, size=packed.size)
    copier.unpack(there, start, packed).finish()
    copy.copy(here, Span.window(packed.host_bytes, start), start, stop)
    transfer(device, found := device.allocate_pinned(size), pool)
    assert np.array_equal(found.host_bytes, host.host_bytes)


BUILD = """
import json, triton
from triton.backends.compiler import GPUTarget
from kvbus.transport.device import base, kernels

built = {}
for target in GPUTarget("cuda", 90, 32), GPUTarget("cuda", 100, 32), GPUTarget("hip", "gfx942", 64):
    for kernel in kernels.copy_span, kernels.sum_span:
        types, tile = {"address": "i64", "TILE": "constexpr"}, {"TILE": base.Device.tile_words[1]}
        source = triton.compiler.ASTSource(kernel, types, tile)
        forms = triton.compile(source, target=target, options=base.LAUNCH_OPTIONS).asm
        assert forms.get("cubin") or forms["hsaco"]
        built[f"{kernel.__name__} {target.arch}"] = forms.get("ptx") or forms["amdgcn"]
print(json.dumps(built))
"""


@pytest.mark.long
def test_they_build_for_both_vendors_with_accesses_of_16_bytes(tmp_path):
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    built = json.loads(subprocess.check_output([sys.executable, "-c", BUILD], env=environment))
    assert len(built) == 6
    for arch in (90, 100):
        for access in ("ld", "st"):
            assert re.search(rf"{access}\.global\.(v2\.b64|v4\.b32)", built[f"copy_span {arch}"])
    assert "global_store_dwordx4" in built["copy_span gfx942"]
