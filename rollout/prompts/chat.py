"""What counts as a chat, for prompts from Python and from files alike."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from rollout.errors import InputError


def is_chat(prompt: Any) -> bool:
    """Whether a prompt is meant as chat messages. `check_messages` says whether they are good ones."""
    return isinstance(prompt, Sequence) and len(prompt) > 0 and isinstance(prompt[0], Mapping)


def is_message(value: Any) -> bool:
    """Tells a chat message from a row of a dataset, which is a mapping too."""
    return isinstance(value, Mapping) and "role" in value


def check_messages(messages: Sequence[Any], first_number: int = 0) -> None:
    """Raise `InputError` for the first bad message. Python counts messages from 0, and a file from 1."""
    for number, message in enumerate(messages, first_number):
        if not is_message(message) or not isinstance(message["role"], str):
            raise InputError(f"chat message {number} has no 'role'")
        if message.get("content") is None and "tool_calls" not in message:
            raise InputError(f"chat message {number} has no 'content'")
