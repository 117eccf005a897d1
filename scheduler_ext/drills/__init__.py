"""Faults that can be injected. Only an engine that was started for drills loads them."""
