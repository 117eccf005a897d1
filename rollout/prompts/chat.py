"""What counts as a chat, and its one plain form, for prompts from Python and from files alike."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rollout.common.plain import KEYS, is_missing, is_ndarray, plain, unwrap
from rollout.errors import InputError, one_line

Message = dict[str, Any]

_SHAREGPT_ROLES = {
    "human": "user",
    **dict.fromkeys(["gpt", "chatgpt", "bing", "bard"], "assistant"),
    **dict.fromkeys(["observation", "function_response"], "tool"),
}
_TEXT_PARTS = ("text", "input_text", "output_text")
_IMAGE_PARTS = ("image", "image_url", "input_image")
IMAGE_KEYS = ("bytes", "image", "image_url", "path", "url")
_MAY_BE_NULL = ("default", "const", "strict")


def is_chat(prompt: Any) -> bool:
    """Whether a prompt is meant as chat messages. `as_messages` says whether they are good ones."""
    return isinstance(prompt, Sequence) and len(prompt) > 0 and isinstance(_as_mapping(prompt[0]), Mapping)


def is_message(value: Any) -> bool:
    """Tells a chat message from a row of a dataset, which is a mapping too."""
    if not isinstance(value := _as_mapping(value), Mapping):
        return False
    is_row = any(key in value for key in KEYS if key != "text" or "content" not in value)
    return not is_row and ("role" in value or {"from", "value"} <= {*value})


def as_messages(chat: Any, first_number: int = 0) -> list[Message]:
    """Plain messages, or `InputError` for the first bad one. Python counts messages from 0, and a file from 1.

    Arrow gives each mapping of a column every key that any has, as null. A template asks whether a key is there, so
    those go again. pandas also turns the integers of such a column into floats.
    """
    given = [_as_mapping(message) for message in unwrap(chat)]
    messages, mappings = plain(given), [each for each in given if isinstance(each, Mapping)]
    nulls = any(value is None and key != "content" for each in mappings for key, value in each.items())
    from_pandas = any(map(is_ndarray, [chat, *(value for each in mappings for value in each.values())]))
    if from_pandas or (nulls and len({frozenset(each) for each in mappings}) == 1):
        messages = _unpadded(messages, integers=from_pandas and nulls)
    return [_checked(message, number) for number, message in enumerate(messages, first_number)]


def as_tools(tools: Any) -> list[Any] | None:
    """JSON schemas, from those or from functions. Datasets often store them as JSON text."""
    if (listed := _parsed(plain(tools), "tools")) is None:
        return None
    listed = [
        _parsed(plain(_as_mapping(tool)), "a tool") for tool in (listed if _is_many(listed) else [listed])
    ]
    if _has_padding(listed) or is_ndarray(tools):
        listed = _unpadded(listed, integers=is_ndarray(tools))
    for number, tool in enumerate(listed):
        if name_of(tool) is None and not (isinstance(tool, dict) and "function" not in tool):
            raise InputError(
                f"tool {number} must be a JSON schema or a function, with a name, not {tool!r:.80}"
            )
    return listed or None


def as_settings(settings: Any, what: str) -> dict[str, Any]:
    """A row's `sampling` or `chat_template_kwargs`. A null is a key that only other rows have."""
    if (settings := _parsed(plain(settings), what)) is None:
        return {}
    if not isinstance(settings, dict) or not all(isinstance(key, str) for key in settings):
        raise InputError(f"{what} must be a mapping with names for keys, not {settings!r:.80}")
    return {key: value for key, value in settings.items() if value is not None}


def text_of(message: Message) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def images_of(message: Message) -> list[Any]:
    """What each of its image parts holds. That is None where the image is in a column of the row."""
    content = message.get("content")
    return [part["image"] for part in content if part["type"] == "image"] if isinstance(content, list) else []


def name_of(tool: Any) -> str | None:
    """Of a tool or a tool call."""
    inner = tool.get("function", tool) if isinstance(tool, dict) else None
    name = inner.get("name") if isinstance(inner, dict) else getattr(tool, "__name__", None)
    return name if isinstance(name, str) else None


def map_calls(message: Message, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Message:
    """A copy in which `change` has replaced the name and arguments of each tool call."""
    if not message.get("tool_calls"):
        return message
    calls = [call | {"function": change(call["function"])} for call in message["tool_calls"]]
    return message | {"tool_calls": calls}


def _as_mapping(value: Any) -> Any:
    """The `openai` client's messages are pydantic models."""
    is_model = hasattr(value, "model_dump") and not isinstance(value, type)
    return value.model_dump(exclude_none=True) if is_model else unwrap(value)


def _is_many(value: Any) -> bool:
    return not isinstance(value, dict) and hasattr(value, "__iter__")


def _parsed(value: Any, what: str) -> Any:
    if is_missing(value):
        return None
    try:
        return json.loads(value or "null") if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise InputError(f"{what} is text, and not valid JSON ({one_line(error)})") from None


def _has_padding(value: Any) -> bool:
    if isinstance(value, dict):
        return any(
            key not in _MAY_BE_NULL if item is None else _has_padding(item) for key, item in value.items()
        )
    return isinstance(value, list) and any(map(_has_padding, value))


def _unpadded(value: Any, integers: bool) -> Any:
    if isinstance(value, dict):
        return {key: _unpadded(item, integers) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_unpadded(item, integers) for item in value]
    return int(value) if integers and isinstance(value, float) and value.is_integer() else value


def _checked(message: Any, number: int) -> Message:
    where = f"chat message {number}"
    if isinstance(message, dict) and "role" not in message and isinstance(message.get("from"), str):
        message = _from_sharegpt(message, where)
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise InputError(f"{where} has no 'role'")
    message = {key: value for key, value in message.items() if value is not None or key == "content"}
    if "function_call" in message and "tool_calls" not in message:  # OpenAI's earlier form
        message["tool_calls"] = [{"type": "function", "function": message.pop("function_call")}]
    if isinstance(images := message.get("images"), list) and images:  # Ollama's form
        text = message.get("content") or []
        parts = [{"type": "image", "image": image} for image in message.pop("images")]
        message["content"] = parts + (text if isinstance(text, list) else [text])
    content, calls = message.get("content"), message.get("tool_calls")
    if content is None and "tool_calls" not in message:
        raise InputError(f"{where} has no 'content'")
    if calls is not None:
        calls = _parsed(calls, f"the tool_calls of {where}")
        if not isinstance(calls, list) or not all(isinstance(call, dict) and name_of(call) for call in calls):
            raise InputError(f"{where}: tool_calls must be a list of calls, each with a name")
        message["tool_calls"] = [_checked_call(call, where) for call in calls]
    if not calls:
        message = {key: value for key, value in message.items() if key != "tool_calls"}
    if content is None or isinstance(content, str):
        return message | {"content": content if calls else content or ""}
    return message | {"content": _checked_content(content, message["role"], where)}


def _checked_call(call: dict[str, Any], where: str) -> dict[str, Any]:
    """In OpenAI's form. LangChain calls the arguments `args`, and Llama `parameters`."""
    inner = call.get("function", call)
    arguments: Any = next((inner[key] for key in ("arguments", "args", "parameters") if key in inner), {})
    try:
        json.dumps(arguments)
    except (TypeError, ValueError) as error:
        raise InputError(f"{where}: the arguments of a tool call are not JSON ({one_line(error)})") from None
    outer = (
        call if "function" in call else {"type": "function"} | {k: v for k, v in call.items() if k == "id"}
    )
    return outer | {"function": {"name": inner["name"], "arguments": arguments}}


def _checked_content(content: Any, role: str, where: str) -> str | list[dict[str, Any]]:
    """A tool's result that is no text is given as JSON, which is what templates that take one make of it."""
    parts = [content] if isinstance(content, dict) else content
    typed = isinstance(parts, list) and all(isinstance(part, dict) and "type" in part for part in parts)
    shows = isinstance(parts, list) and any(map(_holds_image, parts))
    if role in ("tool", "ipython") and not (shows or (typed and parts and all(map(_is_part, parts)))):
        try:
            return json.dumps(content, ensure_ascii=False)
        except (TypeError, ValueError) as error:
            raise InputError(f"{where}: its content is neither text nor JSON ({one_line(error)})") from None
    if not isinstance(parts, list):
        raise InputError(f"{where}: content must be text or a list of parts, not {type(content).__name__}")
    return [_checked_part(part, where) for part in parts] or ""


def _checked_part(part: Any, where: str) -> dict[str, Any]:
    part = {"text": part} if isinstance(part, str) else part
    kind = part.get("type", "text") if isinstance(part, dict) else type(part).__name__
    if kind in _IMAGE_PARTS:
        source = next((part[key] for key in IMAGE_KEYS if not is_missing(part.get(key))), None)
        return {"type": "image", "image": source}
    if kind not in _TEXT_PARTS or not isinstance(part.get("text"), str):
        raise InputError(
            f"{where} has a part of type {kind!r} that is no text, and the service takes only text and images"
        )
    return {"type": "text", "text": part["text"]}


def _holds_image(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in _IMAGE_PARTS and any(map(part.get, IMAGE_KEYS))


def _is_part(part: dict[str, Any]) -> bool:
    kind = str(part["type"])
    return (
        "text" in part if kind in _TEXT_PARTS else any(media in kind for media in ("image", "audio", "video"))
    )


def _from_sharegpt(message: Message, where: str) -> Message:
    rest = {key: value for key, value in message.items() if key not in ("from", "value")}
    speaker, value = message["from"], message.get("value")
    if speaker != "function_call":
        return {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": value} | rest
    calls = _parsed(value, f"the function_call of {where}")
    calls = [
        {"type": "function", "function": call} for call in (calls if isinstance(calls, list) else [calls])
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls} | rest
