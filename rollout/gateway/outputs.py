"""A sample's tokens as the outputs that vLLM's handlers read."""

from __future__ import annotations

import copy
import functools
from collections.abc import Mapping, Sequence
from itertools import groupby
from types import SimpleNamespace
from typing import Any

from vllm.logprobs import Logprob
from vllm.outputs import CompletionOutput, WeightVersionSpan
from vllm.v1.engine.detokenizer import IncrementalDetokenizer

from rollout.client.feed import TokenChunk
from rollout.sampling import Sampling
from rollout.types import Trajectory

_CONTEXT_TOKENS = 8


class Writer:
    """Makes one choice's outputs. vLLM's detokeniser holds back text that may yet become a stop string."""

    def __init__(
        self, tokenizer: Any, prompt_ids: list[int], params: Any, sampling: Sampling, index: int
    ) -> None:
        self._index, self._logprobs, self._stopped = index, params.logprobs, False
        self._tokenizer, self._prompt_ids, self._params = tokenizer, prompt_ids, params
        if sampling.stop or sampling.min_tokens:
            self._params = copy.copy(params)
            self._params.stop, self._params.min_tokens = list(sampling.stop), sampling.min_tokens

    @functools.cached_property
    def _text(self) -> Any:
        request = SimpleNamespace(
            request_id="", sampling_params=self._params, prompt_token_ids=self._prompt_ids
        )
        return IncrementalDetokenizer.from_new_request(self._tokenizer, request)

    def write(self, new: TokenChunk | Trajectory, whole: Trajectory | None) -> CompletionOutput:
        """`whole` comes with the last tokens."""
        by_token = whole is not None and whole.finish_reason == "stop" and whole.stop_string is None
        text = self._decode(new, whole, by_token) if self._params.detokenize else ""
        logprobs = None if self._logprobs is None else self._rows(new)
        output = CompletionOutput(self._index, text, new.token_ids, None, logprobs)
        if whole is not None:
            output.finish_reason, output.weight_versions = whole.finish_reason, _spans(whole.versions)
            named = by_token and whole.token_ids[-1] in whole.sampling.stop_token_ids
            output.stop_reason = whole.token_ids[-1] if named else whole.stop_string
        return output

    def _rows(self, new: TokenChunk | Trajectory) -> list[Any]:
        return as_logprobs(new.token_ids, new.untruncated_logprobs, new.top_logprobs, self._logprobs)

    def _decode(self, new: TokenChunk | Trajectory, whole: Trajectory | None, by_token: bool) -> str:
        text = self._at_once(new.token_ids[: len(new.token_ids) - by_token]) if new is whole else None
        if text is None:
            self._stopped = self._stopped or self._text.update(new.token_ids, by_token) is not None
            text = self._text.get_next_output_text(whole is not None, delta=True)
        return text

    def _at_once(self, ids: list[int]) -> str | None:
        """A whole reply's text in one call, which is many times faster, where that gives the same."""
        params, decode = self._params, self._tokenizer.backend_tokenizer.decode
        if params.stop or params.include_stop_str_in_output or not params.spaces_between_special_tokens:
            return None
        context = self._prompt_ids[-_CONTEXT_TOKENS:]
        before, after = (decode(each, params.skip_special_tokens) for each in (context, context + ids))
        if not before or not after.startswith(before) or "\ufffd" in before or after.endswith("\ufffd"):
            return None  # the detokeniser holds back a character that is cut off
        return after[len(before) :]


def as_logprobs(
    ids: Sequence[int], logprobs: Sequence[float], top: Sequence[Mapping[int, float]], count: int
) -> list[dict[int, Logprob]]:
    """At each place the `count` likeliest tokens, best first, and then the one that is there."""
    rows = []
    for at, (token, logprob) in enumerate(zip(ids, logprobs, strict=True)):
        best = list(top[at].items())[:count] if count else []
        row = {other: Logprob(value, rank) for rank, (other, value) in enumerate(best, 1)}
        row.setdefault(token, Logprob(logprob))
        rows.append(row)
    return rows


def _spans(versions: Sequence[int]) -> list[WeightVersionSpan]:
    spans, start = [], 0
    for version, run in groupby(versions):
        spans.append(WeightVersionSpan(str(version), start, start := start + len(list(run))))
    return spans
