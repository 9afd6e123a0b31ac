"""Pools in GPU or NPU memory: the devices, the copier that packs and unpacks, and its self-check.

A pool on "cpu:0" is host memory that takes these paths, so that they can be run without a GPU.
"""
