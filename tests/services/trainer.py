"""A trainer that broadcasts weights over gloo, by the calls that SGLang's trainers make."""

import os
import socket
from datetime import timedelta


class GlooTrainer:
    def __init__(self, folder):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        import safetensors.torch
        import torch.distributed

        self._dist = torch.distributed
        self._dist.init_process_group("gloo", store=self._dist.HashStore(), rank=0, world_size=1)
        self._tensors = safetensors.torch.load_file(f"{folder}/model.safetensors")
        self._listener = socket.create_server(("127.0.0.1", 0))  # torch's would take every address

    def describe(self):
        tensors = self._tensors.values()
        dtypes = [str(tensor.dtype).removeprefix("torch.") for tensor in tensors]
        shapes = [list(tensor.shape) for tensor in tensors]
        return self._listener.getsockname()[1], list(self._tensors), dtypes, shapes

    def join(self, name, size):
        dist, timeout = self._dist, timedelta(seconds=60)
        port, fd = self._listener.getsockname()[1], self._listener.fileno()
        store = dist.TCPStore("127.0.0.1", port, size, True, timeout, master_listen_fd=os.dup(fd))
        c10d = dist.distributed_c10d
        self._group, _ = c10d._new_process_group_helper(
            size, 0, [], "gloo", dist.PrefixStore(name, store), group_name=name, timeout=timeout
        )
        c10d._world.pg_group_ranks[self._group] = {rank: rank for rank in range(size)}

    def broadcast(self):
        for tensor in self._tensors.values():
            self._dist.broadcast(tensor, 0, group=self._group)
