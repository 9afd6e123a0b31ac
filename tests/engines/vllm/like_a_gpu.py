"""What a test's servers import, so that a CPU can run what vLLM has for GPUs.

Name `Worker` as --worker-cls, which gets this module into each worker.
"""

import os

import torch
from safetensors.torch import load_file
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    SupportsHMA,
)
from vllm.distributed.utils import StatelessProcessGroup
from vllm.distributed.weight_transfer import ipc_engine, nccl_engine
from vllm.model_executor.layers import utils as layers

from tests.engines.vllm.gpu_only import UnmappingWorker


class Worker(UnmappingWorker):
    def discard(self, tags):
        UnmappingWorker.sleep(self)


def _keep_the_weight(layer, remove_weight):
    """As on a GPU. vLLM's CPU kernels would take it out of its parameter."""
    layer.cpu_linear = torch.nn.functional.linear


def _receive_files(engine, update_info):
    """Each handle names a file, in place of a GPU's memory."""
    pairs = zip(update_info.names, update_info.ipc_handles, strict=True)
    engine.model.load_weights((name, load_file(handle["file"])[name]) for name, handle in pairs)


class _StoreGroup:
    """vLLM's own rendezvous, whose store also carries the tensors, in place of NCCL."""

    def __init__(self, init_info, parallel_config):
        self._group = StatelessProcessGroup.create(
            init_info.master_address,
            init_info.master_port,
            init_info.rank_offset + parallel_config.rank,
            init_info.world_size,
        )

    def broadcast(self, tensor, src, stream):
        tensor.copy_(self._group.broadcast_obj(None, src))

    def destroy(self):
        del self._group


layers.dispatch_cpu_unquantized_gemm = _keep_the_weight
ipc_engine.IPCWeightTransferEngine.receive_weights = _receive_files
nccl_engine.worker_init_process_group = _StoreGroup
torch.cuda.current_stream = lambda *device: None
torch.accelerator.synchronize = lambda *device: None
torch.accelerator.empty_cache = lambda: None


class Storage(KVConnectorBase_V1, SupportsHMA):
    """A connector whose cache is the file that TEST_STORAGE names."""

    def reset_cache(self):
        with open(os.environ["TEST_STORAGE"], "w"):
            return True

    def get_num_new_matched_tokens(self, *args):
        return 0, False

    def build_connector_meta(self, scheduler_output):
        return KVConnectorMetadata()

    def request_finished_all_groups(self, *args):
        return False, None

    def _nothing(self, *args, **kwargs):
        pass

    update_state_after_alloc = start_load_kv = _nothing
    wait_for_layer_load = save_kv_layer = wait_for_save = _nothing
