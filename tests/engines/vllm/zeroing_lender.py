"""The control for later turns: a holder that returns zeros, but only in the room `ZEROED_ROOM`.

The class keeps the connector's name, by which a server knows to run the agent.
"""

from kvbus.integrations import vllm
from tests.engines.vllm.reusing import ZEROED_ROOM


class KVBusConnector(vllm.KVBusConnector):
    def register_kv_caches(self, kv_caches):
        super().register_kv_caches(kv_caches)
        self.caches = kv_caches

    def bind_connector_metadata(self, connector_metadata):
        for transfer in connector_metadata.sends:
            if (transfer.source.room, transfer.source.kind) == (ZEROED_ROOM, "return"):
                for cache in self.caches.values():
                    cache[transfer.blocks[0]] = 0
        super().bind_connector_metadata(connector_metadata)
