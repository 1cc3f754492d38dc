"""Captures a step for each batch-size bucket and replays it: CUDA graphs, or launch lists on CPU."""
