"""Seeded fuzzers. `make fuzz` runs them for longer."""
