"""Finds out which sample kills engines, without blaming those that only shared its batch. Pure.

A suspect is a sample with no failovers left, whose last engine died before giving it more than a few tokens. It
is put on probation on an engine on which every other sample has had those few, and that engine gets nothing new
until the suspect has had them too. If the engine dies meanwhile, the suspect is taken to be the cause. The other
samples of its prompt wait for the outcome.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Iterable

from rollout.client.sample import Sample
from rollout.prompts.codec import PromptRequest
from rollout.protocol.messages import EngineRoute

PROBATION_TOKENS = 4


def is_proven(sample: Sample) -> bool:
    """Whether the sample has run for long enough on its present engine to be thought harmless."""
    return len(sample.columns) - sample.base >= PROBATION_TOKENS


class Suspects:
    """The suspects that wait, and the one on probation on each engine."""

    def __init__(self) -> None:
        self.on_probation: dict[str, Sample] = {}
        self._waiting: deque[Sample] = deque()
        self._by_request = Counter[PromptRequest]()

    def __bool__(self) -> bool:
        return bool(self._by_request)

    def add(self, sample: Sample) -> None:
        self._waiting.appendleft(sample)
        self._by_request[sample.request] += 1

    def include(self, request: PromptRequest) -> bool:
        """Whether a sample of this prompt is under suspicion."""
        return request in self._by_request

    def next_for(self, route: EngineRoute) -> Sample | None:
        """A suspect that an engine could take. One of a prompt is on probation at a time."""
        busy = [sample.request for sample in self.on_probation.values()]
        fit = (s for s in self._waiting if route.serves(s.request.sampling.adapter, s.min_version))
        return next((s for s in fit if s.request not in busy), None)

    def begin_probation(self, engine: str, sample: Sample) -> None:
        self._waiting.remove(sample)
        self.on_probation[engine] = sample

    def end_probation(self, engine: str) -> None:
        if (sample := self.on_probation.pop(engine, None)) is not None:
            self._forget([sample])

    def take(self, chosen: Callable[[Sample], bool]) -> list[Sample]:
        """Give up the waiting suspects that `chosen` picks."""
        taken = [sample for sample in self._waiting if chosen(sample)]
        self._waiting = deque(sample for sample in self._waiting if not chosen(sample))
        self._forget(taken)
        return taken

    def _forget(self, samples: Iterable[Sample]) -> None:
        for sample in samples:
            self._by_request[sample.request] -= 1
            if not self._by_request[sample.request]:
                del self._by_request[sample.request]
