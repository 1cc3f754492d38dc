"""Runs the steps that the scheduler hands over."""

from model_executor.runner.runner import ModelRunner

__all__ = ["ModelRunner"]
