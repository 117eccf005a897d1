"""Finds the text that closes a turn which was cut off inside its thinking or a tool call."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile
from typing import Any

from rollout.prompts.codec import Codec


def _tags(*names: str) -> dict[str, str]:
    return {f"<{name}>": f"</{name}>" for name in names}


GEMMA_QUOTE = '<|"|>'
_DSML = "\uff5cDSML\uff5c"
_DEEPSEEK = "<\uff5ctool\u2581{}\uff5c>".format
_THINKING = {
    **_tags("think", "seed:think"),
    "[THINK]": "[/THINK]",
    "<|channel>": "<channel|>",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "<|content_thinking|>": "<|end_message|>",
}
_CALLS = {
    **_tags("tool_call", "seed:tool_call", "minimax:tool_call", "function_calls", "atem:function_calls"),
    **_tags("arg_key", "arg_value", f"{_DSML} calls", f"{_DSML}function_calls", f"{_DSML}tool_calls"),
    **{f"<{name}=": f"</{name}>" for name in ("function", "parameter")},
    **{
        f"<{prefix}{name} name=": f"</{prefix}{name}>"
        for prefix in ("", "atem:", _DSML, f"{_DSML} ")
        for name in ("invoke", "parameter", "function", "param")
    },
    **{_DEEPSEEK(f"{name}\u2581begin"): _DEEPSEEK(f"{name}\u2581end") for name in ("calls", "call")},
    "<|tool_calls_section_begin|>": "<|tool_calls_section_end|>",
    "<|tool_call_begin|>": "<|tool_call_end|>",
    "<|tool_call_start|>": "<|tool_call_end|>",
    "<|tool_call>": "<tool_call|>",
    GEMMA_QUOTE: GEMMA_QUOTE,
    "<|START_ACTION|>": "<|END_ACTION|>",
    "<|content_invoke_tool_json|>": "<|end_message|>",
}
"""These two give the closing marker for each opening one. Other families close both with the end of the turn."""
_INSIDE_CALLS = (_DSML, _DEEPSEEK("sep"), "<|tool_call_argument_begin|>")


class MarkerPairs:
    """Those that a model's template or tokenizer has, and the service's `thinking_markers`."""

    def __init__(self, codec: Codec, template: str) -> None:
        self._codec, added = codec, codec.added_tokens
        self._tokens = {token.content for token in added.values()}
        self._thinking, calls = (
            {start: end for start, end in table.items() if start in template or start in self._tokens}
            for table in (_THINKING, _CALLS)
        )
        self._thinking |= {start: end for start, end in _THINKING.items() if end in template}
        if codec.model.thinking_ids:
            start, end = (self._decode(ids).strip() for ids in codec.model.thinking_ids)
            self._thinking |= {start: end} if start and end else {}
        self._ends = self._thinking | calls
        markers = sorted({*self._ends, *self._ends.values()}, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, markers)) or "(?!)")
        self._between_turns = {*codec.model.eos_token_ids} | {
            number
            for number, token in added.items()
            if token.content.strip()
            and token.content in template
            and token.content not in (*markers, *_INSIDE_CALLS)
        }

    def closing(self, reply: Sequence[int], before: Iterable[int]) -> str:
        """Nothing for a reply that ended its turn. `before` runs backwards from the reply.

        The turn may have begun there: in a generation prompt that opens the thinking, or in an earlier reply.
        """
        if not reply or reply[-1] in self._between_turns:
            return ""
        begun = list(takewhile(lambda token: token not in self._between_turns, before))
        return self.closing_of(self._decode([*reversed(begun), *reply]))

    def closing_of(self, text: str) -> str:
        """The markers that the text of a turn lacks, innermost first."""
        lacking: list[str] = []
        for marker in self._pattern.findall(text):
            end = self._ends.get(marker)
            if marker in lacking:
                del lacking[: lacking.index(marker) + 1]
            elif end and end not in lacking and not (lacking and marker in self._thinking):
                lacking.insert(0, end)
        if not lacking:
            return ""
        # A stop string or the token limit may have cut the first. One character is no sign of a whole token.
        sizes = range(1 + (lacking[0] in self._tokens), len(lacking[0]))
        return "".join(lacking)[
            max((size for size in sizes if text.endswith(lacking[0][:size])), default=0) :
        ]

    def _decode(self, ids: Sequence[int]) -> str:
        return self._codec.backend.decode(list(ids), skip_special_tokens=False)


def markers_of(codec: Codec, options: Mapping[str, Any]) -> MarkerPairs:
    return _markers(codec, codec.template.sources(options))


_markers = functools.lru_cache(16)(MarkerPairs)
