"""Metrics, replay, experiment statistics and the gate's rules."""
