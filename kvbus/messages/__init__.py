"""The control plane: message structs, subjects and the NATS connection."""
