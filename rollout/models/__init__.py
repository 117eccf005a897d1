"""Checkpoints: finding them, and reading which tensors they hold."""
