"""Tuned implementations of the ops in `compilation.ops`."""
