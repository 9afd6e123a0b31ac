"""What runs: the rank actor behind KVManager, the model workers and the local bus."""
