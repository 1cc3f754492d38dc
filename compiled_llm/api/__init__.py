"""CompiledLLM and AsyncLLM, and how they start an engine."""
