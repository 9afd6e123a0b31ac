"""Rooms, pairings and leases, as state machines with no I/O and no clock.

A node is fed events and the time, and acts only through the ports in `ports.py`. The rank's actor
implements those with NATS and threads; the simulator implements them with a seeded queue.
"""
