"""RDMA engines: one transport, and a small adapter for each library."""
