"""kvbus's own workers as a gateway's backend."""
