"""A model's layers, shared among several processes."""
