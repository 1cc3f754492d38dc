"""Builds a model and fills it with weights."""
