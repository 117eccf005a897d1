"""Small helpers that any part may use. They know nothing of rollouts."""
