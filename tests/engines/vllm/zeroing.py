"""The control: a prefill that hands over zeros. Equal texts prove nothing unless this differs.

It zeroes all of a request's blocks. With `"zero": [...]` in the request's kv_transfer_params, it
zeroes only those of the groups that keep that: "full", "window", "chunk" or "state".
"""

from kvbus.integrations.vllm import KVBusConnector
from kvbus.integrations.vllm.groups import groups_of


class ZeroingConnector(KVBusConnector):
    def __init__(self, vllm_config, role, kv_cache_config):
        super().__init__(vllm_config, role, kv_cache_config)
        self.groups = groups_of(vllm_config, kv_cache_config)
        self.chosen = {}

    def request_finished_all_groups(self, request, block_ids):
        self.chosen[request.request_id] = (request.kv_transfer_params or {}).get("zero")
        return super().request_finished_all_groups(request, block_ids)

    def build_connector_meta(self, scheduler_output):
        orders = super().build_connector_meta(scheduler_output)
        orders.chosen, self.chosen = self.chosen, {}
        return orders

    def register_kv_caches(self, kv_caches):
        super().register_kv_caches(kv_caches)
        self.caches = kv_caches

    def bind_connector_metadata(self, connector_metadata):
        for transfer in connector_metadata.sends:
            chosen = connector_metadata.chosen[transfer.request_id]
            for group, blocks in zip(self.groups, transfer.blocks, strict=True):
                if chosen is None or group.keeps.value in chosen:
                    for name in group.specs:
                        self.caches[name][blocks] = 0
        super().bind_connector_metadata(connector_metadata)
