"""Stop strings, found token by token.

vLLM's own search would keep the rest of a speculative frame after the match, and would miss a string that
began before a failover. This one is fed the tokens from before the cut as well.
"""

from __future__ import annotations

from collections.abc import Sequence

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream


class StopScanner:
    """Watches one sample's tokens for any of its stop strings."""

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str], min_tokens: int = 0) -> None:
        """A string that is complete within the first `min_tokens` does not count."""
        self.found: str | None = None
        self._tokenizer, self._stops, self._exempt = tokenizer, stops, min_tokens
        # Special tokens leave no text, so a stop string that names one is matched by id.
        self._stop_ids = {tokenizer.token_to_id(stop) for stop in stops}
        self._stop_ids &= {i for i, token in tokenizer.get_added_tokens_decoder().items() if token.special}
        self._stream = DecodeStream(skip_special_tokens=True)
        self._overlap = max(map(len, stops)) - 1
        self._tail = ""
        self._undecoded: list[int] = []

    def scan(self, tokens: Sequence[int]) -> int | None:
        """How many of `tokens` to keep, if one of them completes a stop string."""
        for count, token in enumerate(tokens, 1):
            text, self._exempt = self._tail + self._decode(token), self._exempt - 1
            if self._exempt < 0 and (token in self._stop_ids or any(stop in text for stop in self._stops)):
                known = len(self._tail) + 1
                places = [(text.find(stop, max(known - len(stop), 0)), stop) for stop in self._stops]
                named = self._tokenizer.id_to_token(token) if token in self._stop_ids else None
                self.found = named or min((each for each in places if each[0] >= 0), default=(0, None))[1]
                if self.found is not None:
                    return count
            if not self._undecoded:
                self._tail = text[-self._overlap :] if self._overlap else ""
        return None

    def _decode(self, token: int) -> str:
        """The text after `_tail`. A token can end a stop string and also begin an unfinished character."""
        self._undecoded.append(token)
        try:
            piece = self._stream.step(self._tokenizer, token)
        except Exception:  # noqa: BLE001 - a bare Exception, when invalid bytes rewrite earlier text
            self._stream = DecodeStream(skip_special_tokens=True)
            piece = self._tokenizer.decode(self._undecoded)
        if piece is None:
            return self._tokenizer.decode(self._undecoded[-8:]).rstrip("\ufffd")
        self._undecoded.clear()
        return piece
