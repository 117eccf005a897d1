"""The Ray actor around one vLLM `AsyncLLM`, and its settings."""
