"""Guards around vLLM's structured outputs."""
