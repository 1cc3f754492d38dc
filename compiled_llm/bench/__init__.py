"""Benchmarks. A machine's speed drifts, so every comparison comes from alternating runs."""
