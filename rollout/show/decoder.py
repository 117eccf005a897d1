"""Turns ids into text, token by token, in a form that is safe to show."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from rollout.common.text import harmless
from rollout.errors import InputError, one_line

_CONTEXT = 4  # earlier tokens that settle a token's leading space
_LONGEST_CHARACTER = 4
_BROKEN = "\ufffd"


class TokenDecoder:
    """Gives each token's text. With no `decode`, that is its id."""

    def __init__(self, decode: Callable[[list[int]], str] | None = None, size: int = 0) -> None:
        self._decode, self._size = decode, size
        self._whole: dict[Any, str | None] = {}
        """The text of each token so far, or None for one that holds a part of a character."""

    @classmethod
    def of(cls, tokenizer: Any) -> TokenDecoder:
        """From a transformers tokenizer, or None."""
        if tokenizer is None:
            return cls()
        return cls(functools.partial(tokenizer.decode, clean_up_tokenization_spaces=False), len(tokenizer))

    @classmethod
    def load(cls, name: str | Path) -> TokenDecoder:
        """From a `tokenizer.json`, a folder that has one, or a model in the hub's cache."""
        from tokenizers import Tokenizer

        path = Path(name).expanduser()
        file = path / "tokenizer.json" if path.is_dir() else path
        if not path.exists():
            file = _in_hub_cache(str(name)) or file
        if not file.is_file():
            raise InputError(f"cannot load a tokenizer: there is no file {file}")
        try:
            tokenizer = Tokenizer.from_file(str(file))
        except Exception as error:
            raise InputError(f"cannot load a tokenizer from {file}: {one_line(error)}") from error
        return cls(functools.partial(tokenizer.decode, skip_special_tokens=False), tokenizer.get_vocab_size())

    @property
    def has_text(self) -> bool:
        return self._decode is not None

    def pieces(self, token_ids: Sequence[int]) -> list[str]:
        """A character that is split over tokens goes to the last of them."""
        if (decode := self._decode) is None:
            return [harmless(f"{token} ") for token in token_ids]
        for token in set(token_ids) - self._whole.keys():
            self._whole[token] = self._alone(token, decode)
        found = list(map(self._whole.__getitem__, token_ids))
        split = [index for index, piece in enumerate(found) if piece is None]
        begins = [0]  # of the latest characters, in this stretch of such tokens
        for previous, index in zip([-2, *split], split, strict=False):
            if index != previous + 1:
                begins = [index]
            start, done = begins[0], begins[-1]
            piece = decode(list(token_ids[start : index + 1]))[len(decode(list(token_ids[start:done]))) :]
            goes_on = index + 1 < min(len(found), done + _LONGEST_CHARACTER) and found[index + 1] is None
            if piece.endswith(_BROKEN) and goes_on:
                piece = ""
            else:
                begins = [*begins[1 - _CONTEXT :], index + 1]
            found[index] = harmless(piece)
        return [piece or "" for piece in found]

    def _alone(self, token: Any, decode: Callable[[list[int]], str]) -> str | None:
        if not isinstance(token, int) or not 0 <= token < self._size:
            return harmless(f"[{token}]")
        first = decode([token])  # some tokenizers drop the first token's leading space
        return None if _BROKEN in first else harmless(decode([token, token])[len(first) :])


def _in_hub_cache(name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    try:
        found = try_to_load_from_cache(name, "tokenizer.json")
    except ValueError:  # not the name of a model
        return None
    return Path(found) if isinstance(found, str) else None
