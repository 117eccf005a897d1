"""Every step of sampling, a token at a time, for tests and benchmarks of the checker. It shares no code with it."""

import numpy as np
import torch

from rollout.common.token_set import TokenSet
from rollout.types import ENVIRONMENT_VERSION, Trajectory, Turn
from tests import tiny

THINKING = ((5, 6), (7, 8, 9))
"""The markers that open and close thinking."""


class StepSampler:
    """One turn's state."""

    def __init__(self, context, sampling, vocab):
        self.sampling, self.context, self.count, self._thought = sampling, [], 0, None
        self._seen, self._counts = torch.zeros(vocab, dtype=torch.bool), torch.zeros(vocab)
        for token in context:
            self._read(token)

    def accept(self, token):
        self._read(token)
        self._counts[token] += 1
        self.count += 1

    def _read(self, token):
        self.context.append(token)
        self._seen[token] = True
        if self._ends_with(THINKING[0]):
            self._thought = 0
        elif self._thought is not None:
            self._thought = None if self._ends_with(THINKING[1]) else self._thought + 1

    def _ends_with(self, ids):
        return tuple(self.context[-len(ids) :]) == ids

    def forced(self):
        budget, closing = self.sampling.thinking_budget, THINKING[1]
        if budget is None or self._thought is None or self._thought < budget:
            return None
        return closing[max((n for n in range(1, len(closing)) if self._ends_with(closing[:n])), default=0)]

    def logprobs(self, logits):
        sampling, logits = self.sampling, logits.float().clone()
        if sampling.allowed_token_ids:
            logits[
                ~torch.isin(torch.arange(len(logits)), torch.tensor(sampling.allowed_token_ids))
            ] = -torch.inf
        for token, bias in (sampling.logit_bias or {}).items():
            logits[token] += bias
        if self.count < sampling.min_tokens:
            logits[tiny.EOS] = -torch.inf
        if (penalty := sampling.repetition_penalty) != 1:
            logits = torch.where(
                self._seen, torch.where(logits > 0, logits / penalty, logits * penalty), logits
            )
        if sampling.frequency_penalty or sampling.presence_penalty:
            logits -= sampling.frequency_penalty * self._counts + sampling.presence_penalty * (
                self._counts > 0
            )
        if (forced := self.forced()) is not None:
            logits.fill_(-torch.inf)[forced] = 0
        logits /= sampling.temperature
        if sampling.min_p:
            logits[logits < logits.max() + np.log(sampling.min_p)] = -torch.inf
        if sampling.top_p < 1:
            ordered = torch.from_numpy(np.sort(logits.numpy())).flip(0)
            count = int((ordered.double().softmax(-1).cumsum(-1) < sampling.top_p).sum())
            logits[logits < ordered[count]] = -torch.inf
        return logits.log_softmax(-1)


def _record(sample, sampler, logits, token, logprobs):
    sampling, whole = sampler.sampling, (logits.float() / sampler.sampling.temperature).log_softmax(-1)
    sample["token_ids"].append(token)
    sample["logprobs"].append(logprobs[token].item())
    sample["untruncated_logprobs"].append(whole[token].item())
    if sampling.top_logprobs:
        top = whole.topk(sampling.top_logprobs)
        sample["top_logprobs"].append(dict(zip(top.indices.tolist(), top.values.tolist(), strict=True)))
    if sampling.return_kept_ids:
        words = np.packbits(np.pad(logprobs.isfinite(), (0, -len(logits) % 32)), bitorder="little").view(
            "<u4"
        )
        places = np.flatnonzero(words)
        sample["kept_ids"].append(TokenSet(np.stack([places, words[places]], 1).astype("<u4").tobytes()))
    sampler.accept(token)


def _columns():
    return {
        name: [] for name in ("token_ids", "logprobs", "untruncated_logprobs", "top_logprobs", "kept_ids")
    }


def _trajectory(model, prompt, sampling, **fields):
    dtype = str(model.dtype).removeprefix("torch.")
    return Trajectory(
        list(prompt),
        sampling=sampling,
        dtype=dtype,
        eos_token_ids=(tiny.EOS,),
        thinking_ids=THINKING,
        **fields,
    )


@torch.no_grad()
def drawn(model, prompts, sampling, seed=0, allow=None):
    """A sample of each prompt, which have one length. `allow(row, tokens)` gives a grammar's mask."""
    generator, vocab = torch.Generator().manual_seed(seed), model.config.get_text_config().vocab_size
    samplers, samples = (
        [StepSampler(each, sampling, vocab) for each in prompts],
        [_columns() for _ in prompts],
    )
    inputs, cache = torch.tensor(prompts), None
    for _ in range(sampling.max_tokens):
        output = model(inputs, cache=cache, use_cache=True, logits_to_keep=1)
        for row, (sampler, sample, logits) in enumerate(
            zip(samplers, samples, output.logits[:, 0], strict=True)
        ):
            masked = (
                logits if allow is None else logits.masked_fill(~allow(row, sample["token_ids"]), -torch.inf)
            )
            logprobs = sampler.logprobs(masked)
            _record(
                sample, sampler, logits, int(logprobs.exp().multinomial(1, generator=generator)), logprobs
            )
        inputs, cache = torch.tensor([sample["token_ids"][-1:] for sample in samples]), output.cache
    versions = [0] * sampling.max_tokens
    return [
        _trajectory(model, prompt, sampling, versions=list(versions), **sample)
        for prompt, sample in zip(prompts, samples, strict=True)
    ]


@torch.no_grad()
def teacher_forced(model, prompt, turns, sampling):
    """A sample with given tokens, but for those that a thinking budget forces. Audit it with `draws=False`.

    `turns` has the tokens of each turn and of the observation after it. The model is a plain decoder.
    """
    ids, spans, vocab = list(prompt), [], model.config.vocab_size
    for tokens, observed in turns:
        sampler = StepSampler(ids, sampling, vocab)
        for token in tokens:
            sampler.accept(sampler.forced() or token)
        spans.append(Turn(len(ids) - len(prompt), len(sampler.context) - len(prompt), sampling))
        ids = [*sampler.context, *observed]
    states, sample, versions = model.model(torch.tensor([ids])).last_hidden_state[0], _columns(), []
    for (start, end, _), (_, observed) in zip(spans, turns, strict=True):
        sampler = StepSampler(ids[: len(prompt) + start], sampling, vocab)
        for some in states[len(prompt) + start - 1 : len(prompt) + end - 1].split(64):
            for logits in model.lm_head(some):
                _record(sample, sampler, logits, ids[len(sampler.context)], sampler.logprobs(logits))
        versions += [0] * (end - start) + [ENVIRONMENT_VERSION] * len(observed)
        sample["token_ids"] += observed
        for name in ("logprobs", "untruncated_logprobs"):
            sample[name] += [0.0] * len(observed)
    return _trajectory(
        model, prompt, sampling, versions=versions, turns=spans if len(spans) > 1 else [], **sample
    )
