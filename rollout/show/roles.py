"""Finds the messages, thinking and tool calls in a chat's text, by the markers of the common chat templates.

They only label the text. Under another template it is still shown whole, as one block for each turn.
"""

from __future__ import annotations

import re

_ROLE = r"system|developer|user|assistant|model|tool|ipython|observation|functions"
_BAR = "[|\uff5c]"
_HEADER = (
    rf"(?:<\|im_start\|>|<\|start_header_id\|>|<\|start_of_role\|>|<\|start\|>|<start_of_turn>|<\|turn>)(?P<role>{_ROLE})"
    rf"(?:<\|end_header_id\|>|<\|end_of_role\|>)?|<{_BAR}(?P<token>(?i:{_ROLE})){_BAR}>"
)
_SPANS = {
    "thinking": (r"<think>|\[THINK\]|<\|channel\|>analysis", r"</think>|\[/THINK\]|<\|end\|>"),
    "tool call": (
        rf"<tool_call>|<\|tool_call>|\[TOOL_CALLS\]|<\|python_tag\|>|<{_BAR}tool.calls.(?:section.)?begin{_BAR}>"
        r"|<\|channel\|>commentary to=",
        rf"</tool_call>|<tool_call\|>|<\|call\|>|<{_BAR}tool.calls.(?:section.)?end{_BAR}>",
    ),
    "tool result": (
        rf"<tool_response>|<\|tool_response>|\[TOOL_RESULTS\]|<{_BAR}tool.output.begin{_BAR}>",
        rf"</tool_response>|<tool_response\|>|\[/TOOL_RESULTS\]|<{_BAR}tool.output.end{_BAR}>",
    ),
}
_OPENS = {name: re.compile(opening) for name, (opening, _) in _SPANS.items()}
_CLOSES = {name: re.compile(closing) for name, (_, closing) in _SPANS.items()}
_MARKER = re.compile("|".join([_HEADER, *(pattern for pair in _SPANS.values() for pattern in pair)]))
_MARKUP = re.compile(rf"(?:{_MARKER.pattern}|<{_BAR}[^\s<>]{{1,30}}{_BAR}>|</?s>|<end_of_turn>|\s)*+")
_NAMES = {"model": "assistant"} | dict.fromkeys(
    ["tool", "ipython", "observation", "functions"], "tool result"
)


def find_roles(text: str, role: str = "") -> list[tuple[int, str]]:
    """Where each part of `text` begins, and what it is. `role` is that of its start."""
    parts, speaker, inside = [(0, role)], "assistant" if role == "thinking" else role, role == "thinking"
    for marker in _MARKER.finditer(text):
        if name := (marker["role"] or marker["token"] or "").lower():
            speaker, inside = _NAMES.get(name, name), False
            parts.append((marker.start(), speaker))
        elif inside:
            if _CLOSES[parts[-1][1]].fullmatch(marker[0]):
                parts.append((marker.end(), speaker))
                inside = False
        else:
            span = next((span for span, opens in _OPENS.items() if opens.fullmatch(marker[0])), None)
            # A system prompt shows how to write a call, and that is no call.
            is_result = span == "tool result" and speaker not in ("system", "developer")
            if span and (speaker == "assistant" or is_result):
                parts.append((marker.start(), span))
                inside = True
    return parts


def begins_a_message(text: str) -> bool:
    return bool(re.match(_HEADER, text))


def is_markup(text: str) -> bool:
    """It holds only a template's markers and white space."""
    return bool(_MARKUP.fullmatch(text))
