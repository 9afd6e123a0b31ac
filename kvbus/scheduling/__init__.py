"""Helpers for an engine's scheduler: page allocation, first tokens, and agreement across ranks."""
