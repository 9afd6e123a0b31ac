import gc
import os
import re
import resource
import weakref
from pathlib import Path

import numpy as np
import pytest

import kvbus
from kvbus import Buffer, KVLayout, KVPool, Rank
from kvbus.layout import segment

SHAPE = {"layers": 2, "kv_heads": 4, "head_dim": 8, "dtype": "bfloat16", "page_size": 16}
LAYOUT = KVLayout.attention(**SHAPE)


def arrays(count=4, shape=(3, 16, 4, 8), dtype=np.uint16):
    return [np.zeros(shape, dtype) for _ in range(count)]


def test_an_allocated_pool_shows_this_ranks_share():
    layout = KVLayout.attention(**{**SHAPE, "layers": 5})
    pool = KVPool.allocate(layout, Rank(tp=1, tp_size=2, pp=1, pp_size=2), pages=7, aux_bytes=10)
    assert pool.layers == range(2, 5)
    assert [(a.shape, a.dtype) for a in pool.kv] == [((7, 16, 2, 8), np.uint16)] * 6
    assert [(a.shape, a.dtype) for a in pool.aux] == [((64, 10), np.uint8)]


def test_mla_is_one_head_on_every_rank():
    layout = KVLayout.mla(layers=3, latent_dim=576, dtype=np.float16, page_size=64)
    pool = KVPool.allocate(layout, Rank(tp=3, tp_size=8), pages=2)
    assert [(a.shape, a.dtype) for a in pool.kv] == [((2, 64, 1, 576), np.float16)] * 3


def test_a_view_keeps_its_memory_after_the_pool_is_gone():
    view = KVPool.allocate(LAYOUT, pages=2).kv[3]
    gc.collect()
    view[...] = 5
    assert view.sum() == 5 * view.size


def test_a_pools_mapping_goes_with_its_last_view():
    pool = KVPool.allocate(LAYOUT, pages=2)
    view, name = pool.kv[0], rf" {os.fstat(pool.segment.fd).st_ino} +/memfd:"
    del pool
    gc.collect()
    assert re.search(name, Path("/proc/self/maps").read_text())
    del view
    assert not re.search(name, Path("/proc/self/maps").read_text())


def test_a_shared_pool_is_not_charged_as_private_memory():
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (64 << 30, limits[1]))
    try:
        assert KVPool.allocate(LAYOUT, pages=1 << 25).segment.bytes.size > 128 << 30
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, limits)


def huge_bytes_in(shared):
    mapping = Path("/proc/self/smaps").read_text().partition(f"\n{shared.address:x}-")[2]
    return int(re.search(r"ShmemPmdMapped: +(\d+) kB", mapping)[1]) << 10


def kernel_has_huge_pages():
    folder = Path("/sys/kernel/mm/transparent_hugepage")
    return (
        tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) >= (6, 1)
        and folder.exists()
        and "[deny]" not in (folder / "shmem_enabled").read_text()
        and int((folder / "hpage_pmd_size").read_text()) == segment.HUGE_PAGE_BYTES
    )


@pytest.mark.skipif(not kernel_has_huge_pages(), reason="no huge pages for shared memory")
def test_a_pool_in_huge_pages_is_mapped_so_by_its_peer_too():
    pool = KVPool.allocate(LAYOUT, pages=1100, huge_pages=True)  # a little over two of them
    assert os.fstat(pool.segment.fd).st_blocks * 512 >= pool.segment.bytes.size
    pool.kv[2][7] = 1
    peers = segment.Segment(os.dup(pool.segment.fd), writable=False)
    assert peers.bytes.sum() == pool.kv[2][7].size
    assert not peers.bytes.flags.writeable
    assert huge_bytes_in(pool.segment) == huge_bytes_in(peers) == 2 * segment.HUGE_PAGE_BYTES
    pool.segment.release()
    assert os.fstat(peers.fd).st_blocks == 0


def test_a_kernel_without_huge_pages_gives_a_warning_and_a_working_pool(monkeypatch, caplog):
    monkeypatch.setattr(segment, "_MADV_COLLAPSE", 9999)
    pool = KVPool.allocate(LAYOUT, pages=1100, huge_pages=True)
    assert "not all in huge pages, which need Linux 6.1" in caplog.text
    pool.kv[3][-1] = 1
    assert pool.segment.bytes.sum() == pool.kv[3][-1].size


def test_wrap_keeps_the_callers_arrays_alive_and_shares_their_memory():
    own = arrays(shape=(48, 4, 8))  # flat by token
    pool, reference = KVPool.wrap(LAYOUT, kv=own), weakref.ref(own[1])
    del own
    gc.collect()
    pool.kv[1][2, 5] = 9
    assert (reference()[37] == 9).all()
    assert (pool.pages, pool.aux) == (3, [])


def wrap(*buffers):
    return KVPool.wrap(LAYOUT, kv=buffers)


ONE = arrays(1)[0]
MISTAKES = {
    "unknown dtype 'float7'": lambda: KVLayout.attention(**{**SHAPE, "dtype": "float7"}),
    "page_size must be at least 1": lambda: KVLayout.attention(**{**SHAPE, "page_size": 0}),
    "tp=2 does not exist": lambda: Rank(tp=2, tp_size=2),
    "must be a non-empty range": lambda: Rank(layers=[0, 1]),
    "can't fill 3 PP stages": lambda: KVPool.allocate(LAYOUT, Rank(pp_size=3), pages=1),
    "the layout has 2 layers": lambda: KVPool.allocate(LAYOUT, Rank(layers=range(3)), pages=1),
    "kv has 3 arrays, but this rank needs 4": lambda: wrap(*arrays(3)),
    r"needs \(pages, 16, 4, 8\)": lambda: wrap(*arrays(shape=(3, 16, 2, 8))),
    "float16, which can't hold bfloat16": lambda: wrap(*arrays(dtype=np.float16)),
    "expected a NumPy array or a torch tensor": lambda: wrap(1, 2, 3, 4),
    "must be contiguous": lambda: wrap(Buffer(ONE.reshape(3, 16, 4, 2, 4)[..., :2], "k", 0)),
    "is it a copy": lambda: wrap(Buffer(ONE, "kv", 0, parts=[Buffer(ONE.copy(), "k", 0)])),
    "must have the layer and state": lambda: wrap(
        Buffer(ONE, "kv", 0, parts=[Buffer(ONE, "k", 1)])
    ),
    "each part of": lambda: wrap(Buffer(ONE, "kv", 0, parts=[ONE])),
    "only aux can be": lambda: wrap(Buffer(ONE, "k", 0, optional=True)),
    "reversed or broadcast": lambda: wrap(Buffer(ONE[::-1], "k", 0)),
    "is given twice": lambda: wrap(Buffer(ONE, "k", 0), Buffer(ONE, "k", 0)),
    "outside this rank's layers": lambda: wrap(Buffer(ONE, "k", 2)),
    "has 8 tokens a page": lambda: wrap(Buffer(ONE[:, :8], "k", 0)),
    "has 4 heads, but TP rank 0 of 1 holds 6": lambda: wrap(Buffer(ONE, "k", 0, total_heads=6)),
    "needs a state name": lambda: wrap(Buffer(ONE, "k", 0, window=4)),
    "'aux' is reserved": lambda: wrap(Buffer(ONE, "k", 0, state="aux")),
}


@pytest.mark.parametrize("words", MISTAKES)
def test_a_wrong_description_is_named(words):
    with pytest.raises(kvbus.UsageError, match=words):
        MISTAKES[words]()


def test_a_pool_that_cannot_exist_is_named():
    with pytest.raises(kvbus.KVBusError, match="can't allocate"):
        KVPool.allocate(LAYOUT, pages=1 << 45)


def test_a_decode_pool_must_be_writable():
    own = arrays()
    own[2].flags.writeable = False
    with pytest.raises(kvbus.UsageError, match="read-only"):
        kvbus.KVManager("decode", "d0", wrap(*own))


def test_opaque_pages_cannot_be_split_by_a_prefix():
    pool = wrap(Buffer(ONE.reshape(3, -1), "block", 0, opaque=True))
    receiver = kvbus.fake.KVManager("decode", "d0", pool).receiver("p0", 1)
    with pytest.raises(kvbus.UsageError, match="opaque pages of 16 tokens can't be split"):
        receiver.init([0, 1], 32, prefix_tokens=8)
