"""Stand-ins for two things that vLLM does only on a GPU. Servers load them by name."""

import ctypes
import mmap

from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1
from vllm.v1.kv_offload.base import OffloadingWorker, TransferResult
from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec
from vllm.v1.worker.cpu_worker import CPUWorker

_libc = ctypes.CDLL(None)
_PROT_NONE = 0


class UnmappingWorker(CPUWorker):
    """Sleeps as the GPU's worker does: the KV cache is lost, and a touch of it is fatal."""

    def load_model(self, *args, **kwargs):
        super().load_model(*args, **kwargs)
        self.vllm_config.model_config.enable_sleep_mode = True  # the CPU platform refuses the flag

    def sleep(self, level=1):
        self._call_if_vllm_has("unregister_kv_caches")
        for pages in self._cache_pages():
            assert _libc.madvise(*pages, mmap.MADV_DONTNEED) == 0
            assert _libc.mprotect(*pages, _PROT_NONE) == 0

    def wake_up(self, tags=None):
        if tags is None or "kv_cache" in tags:
            for pages in self._cache_pages():
                assert _libc.mprotect(*pages, mmap.PROT_READ | mmap.PROT_WRITE) == 0
            self._call_if_vllm_has("restore_kv_caches")

    def _call_if_vllm_has(self, hook):
        if hasattr(KVConnectorBase_V1, hook):
            getattr(get_kv_transfer_group(), hook)()

    def _cache_pages(self):
        for cache in self.model_runner.kv_caches:
            storage = cache.untyped_storage()
            start = storage.data_ptr() + -storage.data_ptr() % mmap.PAGESIZE
            size = (storage.data_ptr() + storage.nbytes() - start) // mmap.PAGESIZE * mmap.PAGESIZE
            yield ctypes.c_void_p(start), ctypes.c_size_t(size)


class HostOffloadingSpec(CPUOffloadingSpec):
    """vLLM's CPU offloading, with plain copies in place of those on a CUDA stream."""

    def get_worker(self, kv_caches):
        return _Copier(kv_caches)


class _Copier(OffloadingWorker):
    def __init__(self, caches):
        self._tensors = [each.tensor for each in caches.tensors]
        self._chunks = {}
        self._finished = []

    def submit_store(self, job_id, blocks, chunks):
        for chunk, pieces in zip(chunks.block_ids, self._pieces(blocks), strict=True):
            self._chunks[chunk] = [ctypes.string_at(*piece) for piece in pieces]
        return self._finish(job_id)

    def submit_load(self, job_id, chunks, blocks, expedited=False):
        for chunk, pieces in zip(chunks.block_ids, self._pieces(blocks), strict=True):
            for (address, size), stored in zip(pieces, self._chunks[chunk], strict=True):
                ctypes.memmove(address, stored, size)
        return self._finish(job_id)

    def get_finished(self):
        finished, self._finished = self._finished, []
        return finished

    def wait(self, job_ids):
        pass

    def make_compute_wait(self, job_ids):
        pass

    def _finish(self, job_id):
        self._finished.append(TransferResult(job_id, success=True))
        return True

    def _pieces(self, blocks):
        """For each block, the address and size of its bytes in each layer."""
        if hasattr(blocks, "block_ids"):  # 0.32
            return [
                [(t[b].data_ptr(), t[b].nbytes) for t in self._tensors] for b in blocks.block_ids
            ]
        (count,) = blocks.group_block_counts
        pieces = list(zip(blocks.ptrs.tolist(), blocks.sizes.tolist(), strict=True))
        return [pieces[block::count] for block in range(count)]
