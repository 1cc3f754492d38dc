"""Runs the steps that the scheduler hands over."""
