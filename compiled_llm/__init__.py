"""An LLM inference engine built on torch.compile."""
