"""The code that runs inside each of an engine's vLLM workers."""
