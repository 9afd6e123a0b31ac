"""A KV connector for vLLM. See docs/vllm.md."""

try:
    from kvbus.integrations.vllm.connector import KVBusConnector
except ImportError as error:
    raise ImportError(f"KVBusConnector needs the interfaces of vLLM 0.32: {error}") from error

__all__ = ["KVBusConnector"]
