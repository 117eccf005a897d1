"""Carries a transformers tokenizer to a client as plain data, since its transformers may be another version."""

from __future__ import annotations

from typing import Any

from tokenizers import Tokenizer


def settings_of(tokenizer: Any) -> dict[str, Any]:
    """What chat templates need beside `tokenizer.json`: their text, and the special tokens that they name."""
    return {"chat_template": tokenizer.chat_template, **tokenizer.special_tokens_map}


def rebuild_tokenizer(tokenizer_json: str, settings: dict[str, Any]) -> Any:
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(tokenizer_json), **settings)
