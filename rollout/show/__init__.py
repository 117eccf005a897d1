"""What `rollout show` prints and its page, whose transcripts the audit's page shares. Needs no torch, vLLM or Ray."""
