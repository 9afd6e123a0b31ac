"""Adapters for inference engines. Each imports its engine, and only the public API of kvbus."""
