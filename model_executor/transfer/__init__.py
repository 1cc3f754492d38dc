"""Copies blocks of the cache to and from the tiers under it."""
