"""Compares an engine with eager PyTorch, and finds what makes them differ."""
