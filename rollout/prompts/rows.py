"""A batch in any container as its items, and an item as its prompt and the settings that go with it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import Field

from rollout.common.plain import KEYS, is_missing, is_ndarray, plain, unwrap
from rollout.common.strict import check_arguments
from rollout.errors import ConfigError, InputError
from rollout.prompts.chat import as_settings, as_tools, is_message
from rollout.sampling import Sampling

_Priority = Annotated[int, Field(gt=-(2**31), lt=2**31)]


@dataclass(frozen=True)
class Options:
    """The keywords of a call that apply to each of its prompts."""

    template: dict[str, Any] = field(default_factory=dict)
    """The chat template's keywords, with `tools`."""
    priority: int = 0

    @classmethod
    def of(cls, tools: Any, chat_template_kwargs: Any, priority: Any) -> Options:
        check_arguments(_Priority, priority=priority)
        return cls(_template(tools, chat_template_kwargs), int(priority))

    def for_row(self, metadata: Mapping[str, Any]) -> dict[str, Any]:
        """The template's keywords. A row's own come first."""
        if not metadata:
            return self.template
        return self.template | _template(metadata.get("tools"), metadata.get("chat_template_kwargs"))


def _template(tools: Any, kwargs: Any) -> dict[str, Any]:
    template = as_settings(kwargs, "chat_template_kwargs")
    listed = as_tools(template.pop("tools", None))
    listed = as_tools(tools) or listed
    return template | {"tools": listed} if listed else template


def as_batch(prompts: Any) -> list[Any]:
    """A list of items. One bare item (text, a chat, ids or a row) is a batch of one, never many tiny ones."""
    if isinstance(whole := unwrap(prompts), str) or (isinstance(whole, Mapping) and _is_row(whole)):
        return [whole]
    batch = list(items_of(whole))
    if batch and all(isinstance(unwrap(item), int) for item in batch):
        return [batch]
    if batch and all(map(is_message, batch)):
        return [prompts if is_ndarray(prompts) else batch]
    return batch


def items_of(prompts: Any) -> Iterator[Any]:
    """A table's rows, or whatever else it holds. An endless source is not read ahead."""
    prompts = unwrap(prompts)
    if isinstance(prompts, Mapping) and (key := _key_of(prompts)) and not _is_row(prompts):
        columns = {name: list(unwrap(column)) for name, column in prompts.items() if _is_column(column)}
        listed = prompts[key] if isinstance(prompts[key], list) else []
        if {type(each).__name__ for each in listed} == {"Tensor"} and len(
            {each.shape for each in listed}
        ) == 1:
            raise InputError(
                "a list of tensors of one length may be a DataLoader's batch, which has a tensor for each position: "
                "give one tensor of two dimensions, or use collate_fn=list"
            )
        if len(columns) < len(prompts) or len({*map(len, columns.values())}) > 1:
            raise InputError("a mapping of prompts is one row, or else columns of one length")
        return (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        raise InputError(
            f"prompts must be a list of text, chats, token ids or rows, not {type(prompts).__name__}"
        )
    if type(prompts).__name__ == "Dataset" and hasattr(prompts, "with_format"):
        return _dataset_rows(prompts)
    return iter(prompts)


def _dataset_rows(dataset: Any) -> Iterator[Any]:
    """`datasets` stops for good at an image that it cannot decode. That row comes undecoded, and so fails alone."""
    position = 0
    while position < len(dataset):
        try:
            for row in dataset.skip(position) if position else dataset:
                position += 1
                yield row
        except (OSError, SyntaxError):  # PIL raises both
            position += 1
            yield dataset.with_format("arrow")[position - 1].to_pylist()[0]


def split(item: Any) -> tuple[Any, dict[str, Any]]:
    """An item's prompt, and its metadata, which is empty unless it is a row."""
    if (
        isinstance(item, str | list)
        or not isinstance(row := unwrap(item), Mapping)
        or not (key := _key_of(row))
    ):
        return item, {}
    prompt, metadata = row[key], {name: value for name, value in row.items() if name != key}
    if key == "input_ids" and (mask := plain(metadata.pop("attention_mask", None))) is not None:
        ids = plain(prompt)  # a tokenizer's padding is no part of the prompt
        aligned = isinstance(ids, list) and isinstance(mask, list) and len(ids) == len(mask)
        prompt = [token for token, real in zip(ids, mask, strict=True) if real] if aligned else None
    if (
        key == "conversations"
        and isinstance(system := metadata.get("system"), str)
        and system
        and _is_column(prompt)
    ):
        turns = list(unwrap(prompt))
        if not any(
            is_message(turn) and "system" in map(turn.get, ("from", "role"))
            for turn in map(unwrap, turns[:1])
        ):
            prompt = [{"role": "system", "content": system}, *turns]
    return prompt, metadata


def sampling_of(metadata: Mapping[str, Any], default: Sampling) -> Sampling:
    """A row's `sampling` replaces the call's if it is a `Sampling`, and changes the fields that it has if not."""
    if (own := metadata.get("sampling")) is None or isinstance(own, Sampling):
        return own or default
    if not isinstance(unwrap(own), Mapping) and not (isinstance(own, str) and own.lstrip().startswith("{")):
        return default  # it is a label of the user's
    changes = as_settings(own, "sampling")
    if isinstance(seed := changes.get("seed"), float) and abs(seed) >= 2**53:
        raise InputError("the row's seed is a float, which has rounded it: store `sampling` as JSON text")
    try:
        return Sampling(**default.model_dump(exclude_unset=True) | changes)
    except (ConfigError, TypeError) as error:
        raise InputError(f"the row's sampling is refused: {error}") from None


def _key_of(row: Mapping[str, Any]) -> str | None:
    present = [key for key in KEYS if key in row]
    return next((key for key in present if not is_missing(row[key])), present[0] if present else None)


def _is_column(value: Any) -> bool:
    value = unwrap(value)
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)


def _is_row(mapping: Mapping[str, Any]) -> bool:
    """Whether it holds one prompt. A slice of a dataset, or a tokenizer's output, has a column of them."""
    if (key := _key_of(mapping)) is None:
        return False
    if not _is_column(value := unwrap(mapping[key])):
        return True
    return any(isinstance(first, int) or is_message(first) for first in map(unwrap, list(value)[:1]))
