"""Low-rank adapters, chosen for each request."""
