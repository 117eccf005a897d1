"""Waiting on a condition. It imports nothing of ours, so the GPU tests can use it on a bare machine."""

import time


def until(condition, timeout=180):
    """Wait for a condition, and return its value."""
    began = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - began
        assert waited < timeout, f"{condition} did not hold within {timeout} s"
        time.sleep(min(0.002 + waited / 10, 0.5))  # asking often would slow a starting engine
    return value
