"""The host side of generation: requests in, steps to the runner, text out."""
