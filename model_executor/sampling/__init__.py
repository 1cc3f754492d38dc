"""From logits to tokens and their log-probabilities."""

from model_executor.sampling.sampler import Sampled, Sampler

__all__ = ["Sampled", "Sampler"]
