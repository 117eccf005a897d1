"""The public names of `rollout.sources.snapshot`, which writes checkpoints for the bridge and the engines alike."""

from rollout.sources.snapshot import MARKER, write_snapshot

__all__ = ["MARKER", "write_snapshot"]
