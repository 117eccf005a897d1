"""Which nodes and GPUs the engines and the trainer get."""
