"""One agent's run through the gateway, as a tree of the tokens that were really sampled and observed."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, Self
from urllib.parse import quote

import msgspec

from rollout.client.agent_run import AgentRun, Run
from rollout.client.job import Job
from rollout.client.run_claims import RunClaims
from rollout.client.tree import Node, Tree, failed
from rollout.errors import InputError
from rollout.gateway.errors import HttpError
from rollout.gateway.prompts import PlacedPrompt, Prompts
from rollout.gateway.request_log import RequestLog
from rollout.gateway.retries import Retries
from rollout.gateway.rounds import ReadRounds
from rollout.prompts.chat import Message
from rollout.prompts.codec import Codec, PromptRequest
from rollout.prompts.history import History
from rollout.sampling import Sampling, sample_seed
from rollout.types import FinishReason, Trajectory

_MOST_IMAGE_BYTES = 1 << 30
_PATIENCE_S = 240.0
"""The longest that a request waits for KV room. Some agents give up on one after 300 s."""
_CLOSED = HttpError(410, "this session is closed")


@dataclass(frozen=True)
class SessionSpec:
    """What a session is opened with."""

    prompt_index: int
    sample_index: int
    metadata: Mapping[str, Any]
    sampling: Sampling
    history: History | None
    priority: int
    seed: int
    max_tokens: int


class SessionOwner(Protocol):
    """What a session tells its `Registry`."""

    def ended(self, session: Session) -> None:
        """It takes no more requests."""

    def release(self, session: Session, result: Callable[[], list[Trajectory]]) -> None:
        """Its holder is done with it."""


class Session(AgentRun):
    """Made by `Gateway.session`. It is safe from any thread, and keeps its trajectories once it is closed.

    Example:
        with gateway.session() as session:
            agent(OpenAI(base_url=session.base_url, api_key=session.api_key), session.model)
        trajectories = session.trajectories()
    """

    def __init__(
        self,
        codec: Codec,
        spec: SessionSpec,
        name: str,
        url: str,
        api_key: str,
        model: str,
        owner: SessionOwner,
    ) -> None:
        claims = RunClaims(spec.priority, codec.model.max_model_len, _PATIENCE_S)
        super().__init__(codec, spec.prompt_index, spec.sample_index, spec.metadata, claims)
        self.id, self.api_key, self.model = name, api_key, model
        self.base_url = f"{url}/sessions/{quote(name)}/v1"
        """For the `openai` and `anthropic` clients alike."""
        self._spec, self._owner = spec, owner
        self._tree, self._prompts, self._responses = Tree(), Prompts(codec, spec.history), ResponseStore()
        self._rounds = ReadRounds()
        self._answered: set[bytes] = set()
        self._unused = defaultdict[bytes, list[Node]](list)
        """At each place, the replies that the agent was given and has not sent back."""
        self._latest: list[Node] = []
        """The choices of the request that ended last."""
        self._retries = Retries[Any]()
        self._exported: object = (0, {})
        self._lock, self._requests = threading.RLock(), itertools.count()
        self._jobs: set[Job] = set()
        self._image_bytes = 0
        self._used_at = time.monotonic()
        self._closed: HttpError | None = None
        self._log = RequestLog()

    @property
    def error(self) -> str | None:
        return self._log.error

    @property
    def forks(self) -> dict[str, int]:
        # The copy is atomic. The client's loop reads it, and must not wait for a prompt to be placed.
        return dict(self._tree.forks)

    def trajectories(self) -> list[Trajectory]:
        """One for each leaf, in the order in which they ended. A turn that several share is sampled in one."""
        with self._lock:
            self._exported = self._tree.turns, self._rewards
            return list(map(self._completed, self._tree.trajectories(self._blank())))

    def close(self) -> None:
        """Refuse its key from now on, and cancel its requests, which leave no trajectory."""
        self._end(_CLOSED)
        if not self._is_streamed:
            self._owner.release(self, self.trajectories)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _is_streamed(self) -> bool:
        """Whether a stream runs its agent, and will conclude it."""
        return self._claims.began_at != -math.inf

    @property
    def _has_unexported(self) -> bool:
        return self._tree.turns > 0 and self._exported != (self._tree.turns, self._rewards)

    def _close(self, timed_out: bool = False) -> None:
        if timed_out:
            self._log.excuse_waiting()
        if (
            self._closed and self._closed.is_fault
        ):  # the gateway closed first, so the agent could not reach it
            self._fail(self._closed.message)
        self._end(_CLOSED)

    def _conclude(self, error: str | None, reward: Any, timed_out: bool) -> Run:
        run = super()._conclude(error, reward, timed_out)
        self._owner.release(self, lambda: self._as_run(run.error, timed_out).trajectories)
        return run

    def _abandon(self, cause: str) -> None:
        """Conclude it for a stream that wants no result."""
        self._close()
        self._owner.release(self, lambda: self._as_run(cause, False).trajectories)

    def _reward_turn(self, reward: float) -> bool:
        with self._lock:
            if len(self._latest) > 1:
                raise InputError("reward_turn rewards one turn, and the latest request had `n` above 1")
            for node in self._latest:
                node.reward += reward
            return bool(self._latest)

    def _fail(self, cause: str) -> None:
        self._log.fail(self._log.begin(), cause)

    def _end(self, why: HttpError) -> None:
        with self._lock:
            if self._closed:
                return
            self._closed, jobs = why, list(self._jobs)
            self._prompts, self._responses = Prompts(self._codec, None), ResponseStore()
            self._rounds = ReadRounds()
            self._retries = Retries[Any]()
        self._owner.ended(self)
        self._log.abandon_all()
        for job in jobs:
            job.cancel()

    def _idle_s(self) -> float:
        if (began_at := self._claims.began_at) is None:  # its stream has not started its agent yet
            return 0.0
        return 0.0 if self._jobs else time.monotonic() - max(self._used_at, began_at)

    def _place_chat(self, messages: list[Message], options: Mapping[str, Any]) -> PlacedPrompt:
        with self._lock:
            return self._prompts.place_chat(messages, options)

    def _place_completion(self, prompt: str | list[int], special_tokens: bool) -> PlacedPrompt:
        with self._lock:
            return self._prompts.place_completion(prompt, special_tokens)

    def _requests_for(self, placement: PlacedPrompt, request: PromptRequest) -> list[PromptRequest]:
        """One for each choice, with a seed of its own in its sampling, by which the checker replays the turn."""
        if self._image_bytes >= _MOST_IMAGE_BYTES:
            raise HttpError(
                400, f"this session holds {_MOST_IMAGE_BYTES >> 30} GiB of images, which is the most"
            )
        sampling, (index, sample), requests = request.sampling, self._indices, []
        if placement.parent.turn and placement.parent.turn.adapter != sampling.adapter:
            # A trajectory is of one model, so what another one said is only a part of its prompt.
            placement.parent, placement.observed, placement.why = Node.root(*placement.prompt), [], "model"
        room = self._room(placement, sampling.n)
        self._pass_over(placement)
        first = (
            sample_seed(self._spec.seed, next(self._requests), 0) if sampling.seed is None else sampling.seed
        )
        for choice in range(sampling.n):
            seed = sample_seed(first, 0, choice) if choice else first
            own = sampling.model_copy(update={"n": 1, "seed": seed})
            most = min(request.max_tokens, room)
            requests.append(each := PromptRequest(index, request.prompt_ids, own, most, seed))
            each.first_sample, each.priority = sample, request.priority or self._spec.priority
            each.follows, each.images = placement.parent.number, request.images
            each.routing = placement.parent.routing
            each.min_version = max(self._min_version, placement.parent.version)
        return requests

    def _room(self, placement: PlacedPrompt, choices: int, least: int = 1) -> int:
        """How many tokens each choice may have. Requests that run at once share it, so `_add` asks again."""
        root = () if placement.parent.turn else placement.parent.observed
        held, new = self._tree.tokens, len(root) + len(placement.observed)
        if (room := (self._spec.max_tokens - held) // choices - new) < least:
            raise HttpError(
                400,
                f"this session holds {held:,} tokens, the request adds at least {(new + least) * choices:,}, "
                f"and the gateway's max_session_tokens is {self._spec.max_tokens:,}",
            )
        return room

    def _pass_over(self, placement: PlacedPrompt) -> None:
        with self._lock:
            if known := placement.known:
                known.is_discarded = False
            for unused in filter(None, map(self._unused.get, placement.passed)):
                with contextlib.suppress(ValueError):
                    unused.remove(known)  # type: ignore[arg-type]
                for node in unused:
                    node.is_discarded = True

    def _lost_reply(self, placement: PlacedPrompt) -> None:
        """One of the replies to this prompt never arrived. Only those that the agent goes on from are trained on."""
        with self._lock:
            for node in self._unused.get(placement.place, ()):
                if node.is_leaf:
                    self._discard(node, "aborted", None)

    def _began(self, job: Job) -> None:
        with self._lock:
            self._jobs.add(job)
            if self._closed:
                job.cancel()
        job._when_done(functools.partial(self._finished, job))

    def _finished(self, job: Job) -> None:
        with self._lock:
            self._jobs.discard(job)
            self._used_at = time.monotonic()

    def _add(self, placement: PlacedPrompt, turn: Trajectory, number: int, is_first: bool) -> Node | None:
        """`is_first` says that no other choice of its request has been added."""
        with self._lock:
            if self._closed or not turn.token_ids:
                return None
            self._room(placement, 1, len(turn.token_ids))
            key = placement.place + placement.setting
            why = "choices" if not is_first else "retry" if key in self._answered else placement.why
            node = self._tree.add(placement.parent, placement.observed, turn, number, why)
            known = len(placement.parent.images) if placement.parent.turn else 0
            self._image_bytes += is_first * sum(len(image.data) for image in turn.images[known:])
            self._answered.add(key)
            if not failed(turn):
                self._unused[placement.place].append(node)
                self._latest = [node] if is_first else [*self._latest, node]
            self._prompts.sampled(placement, node)
            return node

    def _discard(self, node: Node, reason: FinishReason, error: str | None) -> None:
        """The agent never got this turn, so it must not be trained on."""
        with self._lock:
            if node.turn and not failed(node.turn):
                node.turn.finish_reason, node.turn.error = reason, error

    def _said(self, placement: PlacedPrompt, node: Node, messages: list[Message]) -> None:
        with self._lock:
            if not self._closed:
                self._prompts.said(placement, node, messages)


class ResponseStore:
    """The items up to the end of each response. An item that many of them have is kept once."""

    def __init__(self) -> None:
        self._items: dict[bytes, bytes] = {}
        self._responses: dict[str, list[bytes]] = {}

    def add(self, name: str, texts: list[bytes]) -> None:
        """`texts` are the items as JSON."""
        self._responses[name] = list(map(self._items.setdefault, texts, texts))

    def items(self, name: Any) -> list[Any]:
        if not isinstance(name, str) or name not in self._responses:
            raise HttpError(404, f"this session has stored no response {name!r:.80}", "previous_response_id")
        return list(map(msgspec.json.decode, self._responses[name]))
