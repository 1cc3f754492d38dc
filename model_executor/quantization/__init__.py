"""Quantized weights: the schemes, the rounding, and checkpoints that come quantized."""
