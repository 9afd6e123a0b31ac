"""`kvbus bench`: speed beside the machine's own limits, and a soak under faults."""
