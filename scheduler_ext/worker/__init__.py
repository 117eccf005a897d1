"""What the scheduler learns from inside the workers: a step's inputs, logits and experts."""
