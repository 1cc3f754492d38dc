"""Benchmarks. A machine's speed drifts, so every figure that compares two things comes from alternating runs."""
