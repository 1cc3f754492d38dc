"""The compiled-llm command. Results go to stdout, logs and progress to stderr."""
