"""What a room costs beyond its bytes: latency, rate, the scheduler's time, fairness, integrity."""
