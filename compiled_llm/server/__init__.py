"""OpenAI's API over an AsyncLLM: as an HTTP server, and for batch files."""
