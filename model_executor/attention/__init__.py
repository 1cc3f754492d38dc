"""Attention backends over the paged cache."""
