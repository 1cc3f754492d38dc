"""Builds C++ kernels and launches them, one at a time or as a recorded list."""
