"""What crosses processes: typed messages, and a sample's per-token columns. None of it is public."""
