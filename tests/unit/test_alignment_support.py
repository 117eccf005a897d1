"""An incremental sampler that stands in for an engine. It shares no code with the checker."""

import copy
import functools

import torch

from rollout.sampling import Sampling
from rollout.types import Resume, Trajectory
from tests import tiny


@functools.cache
def model(seed):
    return tiny.make_model(seed)


def nudged(base, size, seed=0):
    """`base` after an optimiser step that moves each weight by `size`."""
    stepped, generator = copy.deepcopy(base), torch.Generator().manual_seed(seed)
    for parameter in stepped.parameters():
        parameter.data += size * torch.randn(parameter.shape, generator=generator).sign()
    return stepped


def distribution(logits, sampling):
    if sampling.temperature == 0:
        return logits.log_softmax(-1)
    logits = logits / sampling.temperature
    if 0 < sampling.top_k < logits.shape[-1]:
        logits = logits.masked_fill(logits < logits.topk(sampling.top_k).values[:, -1:], -torch.inf)
    if sampling.top_p < 1:
        ordered, ids = logits.sort(descending=True)
        chances = ordered.softmax(-1)
        ordered[chances.cumsum(-1) - chances >= sampling.top_p] = -torch.inf
        logits = logits.scatter(1, ids, ordered)
    return logits.log_softmax(-1)


def prompts(count, length=5, seed=0):
    return torch.randint(4, 270, (count, length), generator=torch.Generator().manual_seed(seed)).tolist()


@torch.no_grad()
def generate(models, stamps, batch, *, keep_kv=False, rebuild_at=(), matchers=None, draw=0, **settings):
    """Samples token i of each prompt in `batch` from `models[stamps[i]]`, one token a step."""
    sampling = Sampling(**{"max_tokens": len(stamps), "ignore_eos": True} | settings)
    generator = torch.Generator().manual_seed(draw)
    ids, cache, logprobs, resumes = torch.tensor(batch), None, [], []
    for step, version in enumerate(stamps):
        if step and version != stamps[step - 1]:
            resumes.append(Resume(step, "pause", not keep_kv))
            cache = cache if keep_kv else None
        if step in rebuild_at:
            resumes.append(Resume(step, "preemption", True))
            cache = None
        output = models[version](ids if cache is None else ids[:, -1:], cache=cache, use_cache=True)
        cache, logits = output.cache, output.logits[:, -1].float()
        for row, matcher in enumerate(matchers or ()):
            if not matcher.is_terminated():
                import xgrammar

                mask = xgrammar.allocate_token_bitmask(1, logits.shape[1])
                matcher.fill_next_token_bitmask(mask)
                every = torch.arange(logits.shape[1])
                logits[row, (mask[0, every // 32] >> (every % 32)) & 1 == 0] = -torch.inf
        scores = distribution(logits, sampling)
        greedy = sampling.temperature == 0
        tokens = (
            scores.argmax(-1, keepdim=True) if greedy else scores.exp().multinomial(1, generator=generator)
        )
        for row, matcher in enumerate(matchers or ()):
            assert matcher.is_terminated() or matcher.accept_token(int(tokens[row]))
        ids = torch.cat([ids, tokens], dim=1)
        logprobs.append(scores.gather(1, tokens))
    return [
        Trajectory(
            prompt_ids=list(prompt),
            token_ids=row[len(prompt) :],
            logprobs=scores,
            versions=list(stamps),
            sampling=sampling,
            stale_kv=keep_kv and len(set(stamps)) > 1,
            resumes=list(resumes),
            dtype=str(models[stamps[0]].dtype).removeprefix("torch."),
            eos_token_ids=(tiny.EOS,),
        )
        for prompt, row, scores in zip(batch, ids.tolist(), torch.cat(logprobs, 1).tolist(), strict=True)
    ]


def found(report):
    return [(finding.trajectory, finding.index, finding.kind) for finding in report.findings]


def test_the_sampler_rebuilds_or_keeps_its_cache_as_told():
    models, stamps = {0: model(0), 1: model(1)}, [0, 0, 1, 1]
    fresh, kept = (generate(models, stamps, prompts(1), keep_kv=keep)[0] for keep in (False, True))
    assert fresh.logprobs[:2] == kept.logprobs[:2]
    assert fresh.logprobs[2] != kept.logprobs[2]
    assert (fresh.resumes, kept.resumes) == ([Resume(2, "pause", True)], [Resume(2, "pause", False)])
