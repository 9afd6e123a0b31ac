"""The long-running programs: the gateway, the reference workers and the metrics service."""
