"""Architectures, each a short file over the shared layers."""
