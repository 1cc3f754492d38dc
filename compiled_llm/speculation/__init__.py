"""Speculative decoding: cheap guesses at the next tokens, which the model checks several to a step."""
