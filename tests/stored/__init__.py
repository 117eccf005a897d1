"""Files as earlier releases stored them, in a folder for each format version. Never write them again."""

from pathlib import Path

V1 = Path(__file__).parent / "v1"
V2, V3, V4 = (V1.with_name(name) for name in ("v2", "v3", "v4"))
RECORD_V1 = V1 / "record"
