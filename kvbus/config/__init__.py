"""The manager's settings, and the parsers that read options as people type them."""
