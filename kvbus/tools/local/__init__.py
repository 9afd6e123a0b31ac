"""Child processes on this host: an embedded nats-server, and workers."""
