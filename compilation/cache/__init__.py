"""Keeps what compilation makes, so that the next start need not make it again."""
