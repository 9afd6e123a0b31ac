"""kvbus beside NIXL, Mooncake and the limits of the machine, in one run."""
