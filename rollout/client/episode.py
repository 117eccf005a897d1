"""A multi-turn sample. It grows in token ids, so nothing that was sampled is ever tokenised again."""

from __future__ import annotations

import asyncio
import contextlib
import random
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from rollout.client.agent_run import AgentRun
from rollout.client.job import Job, await_job, wait
from rollout.client.loop import ClientLoop
from rollout.client.run_claims import RunClaims
from rollout.client.tree import Node, failed, join
from rollout.common.plain import unwrap
from rollout.errors import InputError, ServiceError, one_line
from rollout.prompts.chat import Message, is_chat, is_message, text_of
from rollout.prompts.excerpt import Excerpt
from rollout.prompts.history import History, HistoryRule
from rollout.prompts.images import Encoded
from rollout.prompts.markers import markers_of
from rollout.prompts.rows import Options, split
from rollout.prompts.turns import continuation
from rollout.protocol.columns import TokenColumns
from rollout.sampling import NEUTRAL, Sampling
from rollout.types import FinishReason, Prompt, Trajectory


@dataclass(frozen=True)
class _Observed:
    """What was observed since the last turn: messages, and then bare text or ids."""

    messages: list[Message] = field(default_factory=list)
    tokens: Encoded = field(default_factory=lambda: Encoded([]))
    """Of both."""
    bare: list[int] = field(default_factory=list)
    history: list[Message] = field(default_factory=list)
    chat: list[Message] = field(default_factory=list)
    """These two are added to the episode's, once the messages are answered."""
    prompt: Encoded | None = None
    """Of the new segment, if the messages begin one."""


class Episode(AgentRun):
    """Made by `RolloutClient.episode`. Use one episode from one thread or task at a time."""

    def __init__(
        self,
        loop: ClientLoop,
        prompt: Prompt,
        max_tokens: int | None,
        prompt_index: int,
        sample_index: int,
        options: Options,
        history: History | None = None,
        sampling: Sampling = NEUTRAL,
        seed: int | None = None,
    ) -> None:
        if max_tokens is not None and max_tokens < 1:
            raise InputError(f"max_tokens must be at least 1, not {max_tokens}")
        chat, metadata = split(prompt)
        claims = RunClaims(options.priority, max_tokens or loop.service.model.max_model_len)
        super().__init__(loop.service.codec, prompt_index, sample_index, metadata, claims)
        weakref.finalize(self, loop.end_run, claims).atexit = False
        self._loop, self._options, self._rule = loop, options, HistoryRule(self._codec, history)
        self._request = request = self._codec.prepare(prompt_index, prompt, sampling, 0, options)
        self.metadata = dict(request.metadata)
        self._sampling = request.sampling.model_copy(update={"n": 1})
        """For a turn that is given none. A row may have its own."""
        self._template: Mapping[str, Any] = {} if request.error else options.for_row(metadata)
        self._chat: list[Message] | None = None
        """The messages before the last reply, if the prompt is a chat."""
        self._reply = ""
        """The text since then, but for the last turn's."""
        if request.error is None and is_chat(unwrap(chat)):
            self._chat = self._codec.read_chat(chat, metadata)
            if self._template.get("continue_final_message"):  # it is part of the first reply
                self._reply = text_of(self._chat.pop())
        elif request.error is None and history == "template":
            raise InputError("history='template' needs a chat for a prompt")
        self._excerpt = Excerpt(self._codec, self._template)
        """Of the `_chat`."""
        self._history = self._excerpt
        """The same with placeholders for the replies. Both are empty until messages are observed."""
        self._seed = random.SystemRandom().getrandbits(63) if seed is None else seed
        self._left = float("inf") if max_tokens is None else max_tokens
        self._node, self._segments = Node.root(request.prompt_ids, request.images), list[Node]()
        """The last turn, and those that ended the earlier segments."""
        self._length = len(request.prompt_ids)
        self._observed = _Observed()
        self._job: Job | None = None
        self._closed = False
        self._running, self._ended = False, request.error is not None
        self._ending: tuple[FinishReason, str | None] = "error" if request.error else "stop", request.error
        self._has_bad_prompt = request.error is not None
        self._error: str | None = None
        self._may_retry = False
        """Nothing was observed since the `_error`, so the next turn is a retry."""

    @property
    def error(self) -> str | None:
        return self._error

    @property
    def remaining(self) -> int:
        """What is left of the budget, which counts sampled and observed tokens alike."""
        return 0 if self._ended else self._room(self._observed)

    @property
    def forks(self) -> dict[str, int]:
        return {"template": len(self._segments)} if self._segments else {}

    def generate(self, sampling: Sampling | None = None) -> Trajectory:
        """Sample the next turn, and return that turn alone. With no budget left it is empty."""
        sampling = self._begin(sampling)
        with self._generating():
            if not self.remaining:
                return self._nothing(sampling)
            return self._append(wait(self._submit(sampling))[0])

    async def agenerate(self, sampling: Sampling | None = None) -> Trajectory:
        sampling = self._begin(sampling)
        with self._generating():
            if not self.remaining:
                await asyncio.sleep(0)  # a caller that loops on empty turns must not block its event loop
                return self._nothing(sampling)
            return self._append((await await_job(self._submit, sampling))[0])

    def observe(self, observation: Prompt | Mapping[str, Any]) -> None:
        """Append what the environment says: chat messages, token ids, or bare text.

        Messages come with the template's end of the last turn and its opening of the next. An observation
        that would leave no room for a reply is left out, and ends the episode as `length`.
        """
        if self._running:
            raise InputError("a turn is still generating")
        if self._ended:
            return
        given, observation = observation, unwrap(observation)
        if isinstance(observation, Mapping) or is_message(observation):
            given = observation = [observation]
        if is_chat(observation):
            self._observe_messages(self._codec.read_chat(given))
        elif isinstance(observation, str):
            self._observe_ids(self._codec.encode_text(observation, special_tokens=False))
        else:
            self._codec.check_ids(ids := self._codec.encode(observation), "the observation")
            self._observe_ids(ids)

    def trajectory(self) -> Trajectory:
        """Everything so far, as one sample. Its finish reason is that of the last turn."""
        if self._segments:
            raise InputError(
                f"the template's history cut this episode into {len(self._segments) + 1} segments: "
                "use `trajectories()`"
            )
        return self.trajectories()[0]

    def trajectories(self) -> list[Trajectory]:
        """One for each segment. Only `history="template"` makes more than one."""
        if not self._closed and not self._running:  # nothing else says that the caller is done with it
            self._loop.end_run(self._claims, is_sure=False)
        blank = self._blank()
        last = join(self._node, blank, self._observed.tokens.ids)
        last.images = list(self._node.context().then(self._observed.tokens).images)
        last.finish_reason, last.error = self._ending
        wholes = [*(join(end, blank) for end in self._segments), last]
        for later in wholes[1:]:
            later.fork = "template"
        return list(map(self._completed, wholes))

    def _reward_turn(self, reward: float) -> bool:
        self._node.reward += reward
        return self._node.turn is not None

    def _close(self, timed_out: bool = False) -> None:
        self._ended = self._closed = True
        if self._job:
            self._job.cancel()
        self._loop.end_run(self._claims)

    def _observe_messages(self, messages: list[Message]) -> None:
        if not self._node.reply or self._observed.bare:
            raise InputError("messages must follow a generated turn, or other messages")
        # Messages observed in a row are one reply, with one opening of the next turn.
        messages, said, prompt = [*self._observed.messages, *messages], list[Message](), None
        codec, node, options = self._codec, self._node, self._template
        if not self._history.rounds:  # only now is the template needed
            first = [{"role": "user", "content": ""}] if self._chat is None else self._chat
            self._history = self._excerpt = self._excerpt.then(first)
        history = self._history.messages
        tokens, added = continuation(codec, history, node.reply, messages, options, before=node.before())
        if self._chat is not None and self._rule.watches:
            closing = markers_of(codec, options).closing(node.reply, node.before())
            reply = self._reply + self._rule.decode(node.reply) + closing
            said = [{"role": "assistant", "content": reply}, *messages]
            ids = codec.encode_text(self._reply, special_tokens=False) + node.reply + tokens.ids
            if not self._rule.only_appends(self._excerpt, said, ids):
                prompt = self._rule.rewritten(node.ids() + tokens.ids, self._chat + said, options)
        self._accept(_Observed(messages, tokens, [], added, said, prompt))

    def _observe_ids(self, ids: list[int]) -> None:
        seen, more = self._observed, Encoded(ids)
        prompt = seen.prompt and seen.prompt.then(more)
        self._accept(replace(seen, tokens=seen.tokens.then(more), bare=seen.bare + ids, prompt=prompt))

    def _accept(self, observed: _Observed) -> None:
        self._may_retry = False
        if self._room(observed) < 1:
            self._ended, self._ending = True, ("length", self._ending[1])
            self._loop.end_run(self._claims)
        else:
            self._observed = observed

    def _room(self, observed: _Observed) -> int:
        added = len(observed.tokens.ids)
        context = len(observed.prompt.ids) if observed.prompt else self._length + added
        return int(min(self._left - added, self._codec.model.max_model_len - context))

    def _context(self) -> Encoded:
        return self._observed.prompt or self._node.context().then(self._observed.tokens)

    def _begin(self, sampling: Sampling | None) -> Sampling:
        if self._running:
            raise InputError("a turn is still generating")
        if self._closed:
            raise InputError("this episode's run has ended")
        if sampling is not None and sampling.n != 1:
            raise InputError(f"an episode is one sample, so n must be 1, not {sampling.n}")
        last = self._node.turn
        adapter = last.adapter if last else self._sampling.adapter
        if sampling is not None and "adapter" in sampling.model_fields_set:
            if last and sampling.adapter != adapter:
                raise InputError(
                    f"an episode is one sample of one model: its adapter is {adapter!r}, not {sampling.adapter!r}"
                )
        elif (sampling := sampling or self._sampling).adapter != adapter:
            sampling = sampling.model_copy(update={"adapter": adapter})
        self._running = True
        return sampling

    @contextlib.contextmanager
    def _generating(self) -> Iterator[None]:
        """An agent may catch what a turn raises, and be graded all the same."""
        try:
            yield
        except ServiceError as error:
            self._fail(one_line(error))
            raise
        except asyncio.CancelledError:
            if self.remaining:
                self._fail("the agent stopped waiting for a turn, and did not ask again")
            raise
        finally:
            self._running = False

    def _fail(self, cause: str) -> None:
        if self._error is None:
            self._error, self._may_retry = cause, True

    def _submit(self, sampling: Sampling) -> Job:
        (index, sample), options = self._indices, Options(priority=self._options.priority)
        # A new segment samples at positions that an earlier one has used.
        seed = self._seed + len(self._segments) + bool(self._observed.prompt)
        self._request = request = self._codec.prepare(index, self._context(), sampling, seed, options)
        request.max_tokens, request.first_sample = min(request.max_tokens, self.remaining), sample
        if not self._observed.prompt:
            request.follows, request.routing = self._node.number, self._node.routing
        request.min_version = max(self._min_version, self._node.version)
        self._job = self._loop.submit([request], run=self._claims)
        return self._job

    def _append(self, turn: Trajectory) -> Trajectory:
        if self._closed:  # its run was concluded without this turn
            return turn
        self._ending, self._job = (turn.finish_reason, turn.error), None
        if failed(turn) and not self._request.is_invalid:
            self._fail(turn.error or "the turn was cancelled")
        elif not failed(turn) and self._may_retry:
            self._error, self._may_retry = None, False
        if not turn.token_ids:  # such as a bad grammar: nothing happened, and the caller may try again
            return turn
        seen, parent = self._observed, self._node
        if seen.messages:
            self._history, self._excerpt = self._history.then(seen.history), self._excerpt.then(seen.chat)
            self._reply = self._rule.decode(seen.bare)
            if self._chat is not None:
                self._chat += seen.chat
        elif self._chat is not None and self._rule.watches:
            self._reply += self._rule.decode([*parent.reply, *seen.bare])
        if seen.prompt:
            self._segments.append(parent)
            parent = Node.root(*seen.prompt)
        self._node = parent.child([] if seen.prompt else seen.tokens.ids, turn, self._request.turn)
        self._left -= len(seen.tokens.ids) + len(turn.token_ids)
        self._length, self._observed = len(turn.prompt_ids) + len(turn.token_ids), _Observed()
        self._ended |= turn.finish_reason == "error"
        if not self.remaining:
            self._loop.end_run(self._claims)
        return turn

    def _nothing(self, sampling: Sampling) -> Trajectory:
        if self._ending[0] != "error" or not self._ended:
            self._ending = "length", None
        ids, images = self._context()
        return Trajectory(
            ids,
            **TokenColumns.empty().to_fields(),
            finish_reason=self._ending[0],
            error=self._ending[1],
            sampling=sampling,
            images=list(images),
        )
