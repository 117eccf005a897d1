"""Files as earlier releases stored them, in a folder for each format version. Never write them again."""

from pathlib import Path

V1 = Path(__file__).parent / "v1"
