"""The control: a prefill that hands over zeros. Equal texts prove nothing unless this differs."""

from kvbus.integrations.vllm import KVBusConnector


class ZeroingConnector(KVBusConnector):
    def register_kv_caches(self, kv_caches):
        super().register_kv_caches(kv_caches)
        self.caches = list(kv_caches.values())

    def bind_connector_metadata(self, connector_metadata):
        for transfer in connector_metadata.sends:
            for cache in self.caches:
                cache[transfer.blocks[0]] = 0
        super().bind_connector_metadata(connector_metadata)
