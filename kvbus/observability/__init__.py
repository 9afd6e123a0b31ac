"""Metrics, timelines, traces, profiles and logs."""
