"""A session's earlier responses, for `previous_response_id`. Pure."""

from __future__ import annotations

import json
from typing import Any

from rollout.gateway.refusal import Refusal


class ResponseStore:
    """The items up to the end of each response. An item that many of them have is kept once."""

    def __init__(self) -> None:
        self._items: dict[str, str] = {}
        self._responses: dict[str, list[str]] = {}

    def add(self, name: str, texts: list[str]) -> None:
        """`texts` are the items as JSON."""
        self._responses[name] = [self._items.setdefault(text, text) for text in texts]

    def items(self, name: Any) -> list[Any]:
        if not isinstance(name, str) or name not in self._responses:
            raise Refusal(404, f"this session has stored no response {name!r:.80}", "previous_response_id")
        return list(map(json.loads, self._responses[name]))
