"""Turns a PyTorch module into a compiled program and captured graphs. Knows no model."""
