"""`python -m dynamo.vllm`, on a vLLM that is newer than the 0.31.0 that Dynamo pins."""

import runpy

from vllm.v1.engine import utils

if __name__ == "__main__":
    utils.get_engine_zmq_addresses = None  # imported at start, and called only for embedding models
    runpy.run_module("dynamo.vllm", run_name="__main__")
