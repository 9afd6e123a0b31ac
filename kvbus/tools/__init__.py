"""What the short-lived commands run: the benchmark, the soak, child processes and a local NATS."""
