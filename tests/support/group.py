"""A Host that is one rank of a real gloo group."""

import os

import kvbus
from tests.support.host import Host


class GroupHost(Host):
    def join(self, rank, size, store):
        import torch.distributed

        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=size)

    def agree(self, rooms):
        polls = kvbus.poll_and_all_reduce([self.rooms[room][0][1] for room in rooms])
        return [[poll.name, draining] for poll, draining in zip(polls, polls.draining, strict=True)]
