"""Reads what a recorded folder has beside its rows."""

import pyarrow.parquet as pq

from rollout.storage.record import header_of


def headers(folder):
    return [header_of(part, pq.read_schema(part)) for part in sorted(folder.glob("*.parquet"))]
