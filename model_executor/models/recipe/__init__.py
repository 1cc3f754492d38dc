"""Runs a model that was imported from Transformers, from its recipe and without Transformers."""
