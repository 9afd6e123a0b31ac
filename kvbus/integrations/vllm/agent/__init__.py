"""A vLLM server's agent. See docs/vllm-commands.md.

A command passes through up to three of vLLM's processes, and each has a part here:

    API server    front_end.py runs the `ServerAgent`, and server.py is what it commands.
    engine core   core.py, one for each DP rank, has the scheduler and the weights version.
    worker        worker.py has the model and the kvbus rank.

They talk over vLLM's own utility calls and collective RPC: see calls.py.

On a `kv_both` server, reuse.py also serves the gateway's later turns, migrations and resumes.
"""
