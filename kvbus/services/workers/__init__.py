"""Reference prefill and decode workers. Start with worker.py."""
