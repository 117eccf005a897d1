"""What runs in the caller's process: submitting, routing, failover, streams and episodes."""
