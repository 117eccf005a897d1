"""From the caller's prompts to token ids, and from token ids back to text."""

from __future__ import annotations

import contextlib
import functools
import logging
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tokenizers import AddedToken, Tokenizer

from rollout.common.plain import KEYS, plain, unwrap
from rollout.errors import InputError, one_line
from rollout.models.tokenizer import rebuild_tokenizer
from rollout.prompts.chat import Message, as_messages, as_tools, is_chat, name_of
from rollout.prompts.image_rows import has_places, image_column, with_images
from rollout.prompts.images import LEAST_TOKENS, Encoded, ImageCodec, is_path
from rollout.prompts.rows import Options, sampling_of, split
from rollout.prompts.template import ChatTemplate
from rollout.protocol.expert_log import PathRouting
from rollout.protocol.messages import ModelInfo
from rollout.sampling import Sampling
from rollout.types import Image, packed

log = logging.getLogger(__name__)
_MOST_CHARS_A_TOKEN = 256
"""Text longer than this many characters for each token of context is refused without being tokenised."""
_LONG_TEXT = 1 << 16
_NO_OPTIONS = Options()


@dataclass(slots=True, eq=False)
class PromptRequest:
    """One prompt of a job, as token ids. Its `sampling.n` samples share this object."""

    index: int
    prompt_ids: list[int]
    sampling: Sampling
    max_tokens: int
    seed: int
    error: str | None = None
    """Why its samples fail, if they do."""
    is_invalid: bool = field(default=False, kw_only=True)
    """The `error` lies in the request itself, and is no fault of the service."""
    follows: int = field(default=0, kw_only=True)
    """For a turn of a run: the `turn` that its prompt extends, or 0."""
    routing: PathRouting | None = field(default=None, kw_only=True)
    """The experts of that turn, which an engine need not send again."""
    turn: int = field(default=0, kw_only=True)
    """Its number in that run, once the dispatcher has it."""
    cached_tokens: int | None = field(default=None, kw_only=True)
    """Of the prompt's, how many the first of its samples to get a token found in the cache."""
    min_version: int = 0
    first_sample: int = 0
    """The `sample_index` of its first sample."""
    priority: int = 0
    metadata: dict[str, Any] = field(default_factory=dict)
    scored: int = 0
    """As in an `EngineRequest`. The engine's answer is put in `scores`."""
    scores: tuple[list[float], list[dict[int, float]]] | None = None
    images: Sequence[Image] = ()
    needs_text: bool = True
    """False if its caller decodes the tokens itself."""
    _packed_ids: Any = field(default=None, init=False)

    def packed_ids(self) -> Any:
        """For its trajectories, which share one array."""
        if self._packed_ids is None:
            self._packed_ids = packed(self.prompt_ids, "i")
        return self._packed_ids[:] if isinstance(self._packed_ids, list) else self._packed_ids


class Text(NamedTuple):
    """A prompt that has been read, and has only to be tokenised."""

    text: str
    special_tokens: bool
    to_prompt: Callable[[list[int]], Encoded]
    """Takes its ids."""


@contextlib.contextmanager
def _failing_alone(request: PromptRequest) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        request.error, request.is_invalid = str(error), True
    except (ValueError, TypeError, OverflowError, RecursionError) as error:  # a row may hold any object
        request.error, request.is_invalid = f"the row cannot be read: {one_line(error)}", True


def as_ids(ids: Iterable[Any]) -> list[int]:
    try:
        return list(map(operator.index, ids))
    except TypeError as error:
        raise InputError(f"token ids must be integers: {error}") from None


class Codec:
    """The service's tokenizer and chat template, with its limits on a prompt."""

    def __init__(self, model: ModelInfo, max_constraint_bytes: int) -> None:
        self.model, self._max_constraint_bytes = model, max_constraint_bytes
        self.backend = Tokenizer.from_str(model.tokenizer_json)
        self.backend.no_truncation()
        self.backend.no_padding()
        self.images = ImageCodec(model)
        self._encode_prompt = functools.lru_cache(1)(self.encode_text)
        """Each episode of a group has the same prompt."""
        self._text_wanted, self._warn = False, functools.cache(log.warning)

    @functools.cached_property
    def tokenizer(self) -> Any:
        """The transformers tokenizer. Importing it takes seconds, so only chats pay for it."""
        return rebuild_tokenizer(self.model.tokenizer_json, self.model.tokenizer_settings)

    @functools.cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, self.model.vision.chat_template if self.model.vision else None)

    @functools.cached_property
    def added_tokens(self) -> dict[int, AddedToken]:
        return self.backend.get_added_tokens_decoder()

    @functools.cached_property
    def _opening(self) -> list[int]:
        """The ids that the tokenizer puts before any text, such as a BOS."""
        encoding = self.backend.encode("a")
        return encoding.ids[: [*encoding.special_tokens_mask, 0].index(0)]

    def prepare(
        self, index: int, item: Any, sampling: Sampling, seed: int, options: Options = _NO_OPTIONS
    ) -> PromptRequest:
        """Tokenise and check a prompt or a row. What is wrong with it goes in `error`, so that it fails alone.

        `seed` is for a sampling that has none. It has three steps, so that a batch can tokenise its texts together.
        """
        request, prompt = self.begin(index, item, sampling, seed, options)
        self.finish(request, self.read(request, prompt, options))
        return request

    def begin(
        self, index: int, item: Any, sampling: Sampling, seed: int, options: Options
    ) -> tuple[PromptRequest, Any]:
        """A request that has its sampling, and its prompt as it was given. This step is quick."""
        prompt, metadata = split(item)
        request = PromptRequest(index, [], sampling, 0, seed, priority=options.priority, metadata=metadata)
        with _failing_alone(request):
            request.sampling = sampling = sampling_of(metadata, sampling)
            request.seed = seed if sampling.seed is None else sampling.seed
        return request, prompt

    def read(self, request: PromptRequest, given: Any, options: Options) -> Text | Encoded | None:
        """None if the row is bad."""
        if not request.is_invalid:
            with _failing_alone(request):
                return self._read_row(given, options, request.metadata)
        return None

    def finish(
        self, request: PromptRequest, prompt: Text | Encoded | None, ids: list[int] | None = None
    ) -> None:
        """`ids` are those of a `Text`, if it has been tokenised."""
        with _failing_alone(request):
            if isinstance(prompt, Text):
                if ids is None:
                    ids = self._encode_prompt(prompt.text, special_tokens=prompt.special_tokens).copy()
                prompt = prompt.to_prompt(ids)
            if prompt is not None:
                request.prompt_ids, request.images = prompt
                room = self.model.max_model_len - len(request.prompt_ids)
                request.max_tokens = min(request.sampling.max_tokens, room)
                self.check(request)
        if (
            self.model.vision
            and (column := image_column(request.metadata))
            and not all(map(is_path, column[1]))
        ):
            del request.metadata[column[0]]  # the trajectory has them as `images`

    def read_chat(self, given: Any, metadata: Mapping[str, Any] | None = None) -> list[Message]:
        """Plain messages, with their own images and their row's, all read."""
        messages = as_messages(given)
        beside = self._row_images(metadata, has_places(messages)) if metadata else []
        return self.images.read_chat(with_images(messages, beside) if beside else messages)

    def encode_chat(self, messages: Sequence[Message], options: Mapping[str, Any]) -> Encoded:
        """`messages` come from `read_chat`."""
        text = self.template.render(messages, options)  # the template writes any BOS
        return self.images.place_chat(self.encode_text(text, special_tokens=False), messages)

    def _read_row(self, given: Any, options: Options, metadata: Mapping[str, Any]) -> Text | Encoded:
        if isinstance(given, Encoded):  # an episode's context
            return given
        if is_chat(unwrap(given)):
            messages = self.read_chat(given, metadata)
            text = self._fitting(self.template.render(messages, options.for_row(metadata)))
            return Text(text, False, functools.partial(self._chat_prompt, messages))
        if isinstance(given, str) and given and not self._row_images(metadata):
            self._refuse_tools(given, options, metadata)
            text = self._fitting(given)
            return Text(
                text, True, lambda ids: self._bare_prompt(self._with_one_opening(ids), True, metadata)
            )
        return self._bare_prompt(self.encode(given, options, metadata), isinstance(given, str), metadata)

    def _chat_prompt(self, messages: Sequence[Message], ids: list[int]) -> Encoded:
        prompt = self.images.place_chat(ids, messages)
        if not prompt.images:
            self.images.refuse_placeholders(prompt.ids, 1)
        return prompt

    def _bare_prompt(self, ids: list[int], is_text: bool, metadata: Mapping[str, Any]) -> Encoded:
        if not (beside := self._row_images(metadata)):
            self.images.refuse_placeholders(ids, 1 if is_text else LEAST_TOKENS)
            return Encoded(ids)
        if not is_text and all(isinstance(each, Image) for each in beside):
            return Encoded(ids, list(map(self.images.adopt, beside)))
        if self.images.vision.token_id not in ids:
            raise InputError(
                "images need a chat, and this prompt has no place for one: give it as a user's message"
            )
        return self.images.place(
            ids, [self.images.read(each, f"image {i} of the row") for i, each in enumerate(beside)]
        )

    def _row_images(self, metadata: Mapping[str, Any], expected: bool = False) -> list[Any]:
        if (column := image_column(metadata, expected)) is None:
            return []
        if self.model.vision is None and not isinstance(column[1][0], Image):
            self._warn(
                f"the column {column[0]!r} is only metadata. This model takes no images: {self.model.why_no_images}"
            )
            return []
        return column[1]

    def encode(
        self, given: Any, options: Options = _NO_OPTIONS, metadata: Mapping[str, Any] | None = None
    ) -> list[int]:
        """Text or token ids."""
        if isinstance(prompt := plain(given), str):
            self._refuse_tools(prompt, options, metadata or {})
            return self._with_one_opening(self.encode_text(prompt, special_tokens=True)) if prompt else []
        if isinstance(prompt, dict):
            raise InputError(f"a row needs the key {KEYS[0]!r}, and this one has only {list(prompt)!s:.200}")
        if not isinstance(prompt, list):
            raise InputError(f"a prompt is text, chat messages or token ids, not {type(prompt).__name__}")
        return as_ids(prompt)

    def _refuse_tools(self, text: str, options: Options, metadata: Mapping[str, Any]) -> None:
        tools = options.template.get("tools", ())
        with contextlib.suppress(InputError):  # beside text, a row's `tools` may be a label of the user's
            tools = as_tools(metadata.get("tools")) or tools
        # A text that names every tool was rendered with them.
        if any((name_of(tool) or "") not in text for tool in tools):
            raise InputError("tools need a chat, and this prompt is text: give it as a user's message")

    def _with_one_opening(self, ids: list[int]) -> list[int]:
        """Text that has been through a chat template has its BOS already."""
        size = len(self._opening)
        return ids[size:] if ids[size : 2 * size] == self._opening else ids

    def _fitting(self, text: str) -> str:
        if len(text) > _MOST_CHARS_A_TOKEN * self.model.max_model_len:
            raise InputError(self._too_long(f"{len(text)} characters"))
        return text

    def encode_text(self, text: str, *, special_tokens: bool) -> list[int]:
        self._fitting(text)
        try:
            if len(text) > _LONG_TEXT:  # only the call for a batch lets other threads run
                return self.backend.encode_batch_fast([text], add_special_tokens=special_tokens)[0].ids
            return self.backend.encode(text, add_special_tokens=special_tokens).ids
        except (TypeError, UnicodeError):
            raise InputError("the prompt is not valid Unicode: it has a lone surrogate") from None

    def check_ids(self, ids: Sequence[int], what: str, start: int = 0) -> None:
        size, new = self.model.vocab_size, ids[start:] if start else ids
        if new and not (min(new) >= 0 and max(new) < size):
            position = next(i for i, token in enumerate(ids) if not 0 <= token < size)
            raise InputError(
                f"token id {ids[position]} at position {position} of {what} "
                f"is outside the vocabulary (0 to {size - 1})"
            )

    def check(self, request: PromptRequest, checked: int = 0) -> None:
        """Raises `InputError` if the engines could not sample it. Its first `checked` ids are known to be good."""
        if not request.prompt_ids:
            raise InputError("the prompt is empty")
        if request.max_tokens < 1:
            raise InputError(self._too_long(f"{len(request.prompt_ids)} tokens"))
        self.check_ids(request.prompt_ids, "the prompt", checked)
        if request.images:
            self.images.check(request.prompt_ids, request.images)
        self.check_ids(request.sampling.stop_token_ids, "stop_token_ids")
        allowed = request.sampling.allowed_token_ids
        self.check_ids(allowed or (), "allowed_token_ids")
        self.check_ids(list(request.sampling.logit_bias or ()), "logit_bias")
        if request.sampling.top_logprobs > self.model.vocab_size:
            raise InputError(f"top_logprobs is above the size of the vocabulary, {self.model.vocab_size}")
        if request.sampling.thinking_budget is not None and not self.model.thinking_ids:
            raise InputError(
                "thinking_budget needs thinking_markers in the config that this tokenizer can spell"
            )
        stops = *self.model.eos_token_ids, *request.sampling.stop_token_ids
        if allowed and request.sampling.min_tokens and set(allowed).issubset(stops):
            raise InputError("allowed_token_ids has only stop tokens, and min_tokens allows none of them")
        if (constraint := request.sampling.constraint) and len(constraint[1]) > self._max_constraint_bytes:
            limit = f"limits.max_constraint_bytes is {self._max_constraint_bytes}"
            raise InputError(
                f"the {constraint[0]} is too large: it has {len(constraint[1])} bytes, and {limit}"
            )

    def _too_long(self, size: str) -> str:
        return f"the prompt is too long: {size} leave no room in max_model_len {self.model.max_model_len}"

    def text(
        self, tokens: Sequence[int], sampling: Sampling, stopped: bool, needed: bool = True
    ) -> str | Callable[[], str]:
        """A sample's text, or a call that makes it.

        Decoding costs more than all else that the client does for a token, so it waits until a text is read.
        From then on each is made as its sample ends, while the engines are still at work on the others.
        """
        if needed and self._text_wanted:
            return self._decode(tokens, sampling, stopped)
        return functools.partial(self._decode, tokens, sampling, stopped)

    def _decode(self, tokens: Sequence[int], sampling: Sampling, stopped: bool) -> str:
        """Without special tokens, and without the stop token or stop string that ended it."""
        self._text_wanted = True
        if stopped and tokens and tokens[-1] in sampling.stop_token_ids:
            tokens = tokens[:-1]
        text = self.backend.decode(list(tokens)) if tokens else ""
        # A stop string that was complete within `min_tokens` did not count.
        exempt = self.backend.decode(list(tokens[: sampling.min_tokens])) if sampling.min_tokens else ""
        known = len(exempt.rstrip("\ufffd")) + 1
        places = (text.find(stop, max(known - len(stop), 0)) for stop in sampling.stop)
        if stopped and (found := [at for at in places if at >= 0]):
            return text[: min(found)]
        return text
