"""A model's files, and what their headers say. Imports no torch."""

from model_executor.checkpoint.base import QUANTIZED, CheckpointError, TensorHeader
from model_executor.checkpoint.files import Checkpoint

__all__ = ["QUANTIZED", "Checkpoint", "CheckpointError", "TensorHeader"]
