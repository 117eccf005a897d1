"""Plants single-token faults in sound trajectories, for tests and benchmarks of the checker."""

import random
from dataclasses import replace
from typing import NamedTuple

FAULTS = ("dropped", "doubled", "replaced", "swapped", "wrong_stamp", "shifted_logprob")


class Planted(NamedTuple):
    trajectory: int
    index: int
    fault: str


def corrupt(sample, fault, index, *, token=None, version=None, shift=0.05):
    """A copy of `sample` with one fault at `index`, as if it had been damaged on its way to the client."""
    rows = list(zip(sample.token_ids, sample.logprobs, sample.versions, strict=True))
    own_token, logprob, stamp = rows[index]
    moved = 0
    if fault == "dropped":
        del rows[index]
        moved = -1
    elif fault == "doubled":
        rows.insert(index, rows[index - 1])
        moved = 1
    elif fault == "replaced":
        rows[index] = (token, logprob, stamp)
    elif fault == "swapped":
        following = rows[index + 1]
        rows[index], rows[index + 1] = (*following[:2], stamp), (own_token, logprob, following[2])
    elif fault == "wrong_stamp":
        rows[index] = (own_token, logprob, version)
    elif fault == "shifted_logprob":
        rows[index] = (own_token, logprob - shift, stamp)
    else:
        raise ValueError(f"unknown fault {fault!r}")

    def move(place):
        return place + moved if place > index else place

    return replace(
        sample,
        token_ids=[row[0] for row in rows],
        logprobs=[row[1] for row in rows],
        versions=[row[2] for row in rows],
        loss_mask=[],
        untruncated_logprobs=[],
        resumes=[resume._replace(index=move(resume.index)) for resume in sample.resumes],
        turns=[turn._replace(start=move(turn.start), end=move(turn.end)) for turn in sample.turns],
    )


def plant(trajectories, count, *, vocab, seed=0, faults=FAULTS, shift=0.05, after=1):
    """A copy of the list with `count` faults, each in another trajectory, and where they are.

    A site is any sampled token with a sampled token on both sides, and `after` tokens behind the fault. It is
    never chosen by what the checker says about it. Two tokens of one id are not swapped, as that changes no token.
    """
    rng = random.Random(seed)
    stamps = sorted({version for sample in trajectories for version in sample.versions if version >= 0})
    faults = [fault for fault in faults if fault != "wrong_stamp" or len(stamps) > 1]
    damaged, planted = list(trajectories), []
    for position in rng.sample(range(len(damaged)), len(damaged)):
        sample = damaged[position]
        fault, ids = faults[len(planted) % len(faults)], sample.token_ids
        sites = [i for i in range(1, len(ids) - after) if min(sample.versions[i - 1 : i + 2]) >= 0]
        if fault == "swapped":
            sites = [i for i in sites if ids[i] != ids[i + 1] and (after == 1 or i + 1 < len(ids) - after)]
        if not sites or len(planted) == count:
            continue
        index = rng.choice(sites)
        rank = stamps.index(sample.versions[index])
        neighbours = [stamps[i] for i in (rank - 1, rank + 1) if 0 <= i < len(stamps)]
        damaged[position] = corrupt(
            sample,
            fault,
            index,
            token=(sample.token_ids[index] + rng.randrange(1, vocab)) % vocab,
            version=rng.choice(neighbours) if neighbours else None,
            shift=shift,
        )
        planted.append(Planted(position, index, fault))
    if len(planted) < count:
        raise ValueError(f"only {len(planted)} trajectories are long enough for a fault, not {count}")
    return damaged, sorted(planted)


def restamp(sample, rng, last):
    """A copy with wrong stamps, each a neighbour of the right one. Also returns how, and the first wrong token."""
    stamps, digests = list(sample.versions), sample.digests
    changes = [i for i in range(1, len(stamps)) if stamps[i] != stamps[i - 1]]
    step = -1 if stamps[-1] == last else 1
    how = rng.choice(["early", "late", "erased"] if changes else ["all", "all and digests", "one token"])
    if how in ("all", "all and digests"):
        stamps = [version + step for version in stamps]
        digests = digests if how == "all" else {version + step: digest for version, digest in digests.items()}
    elif how == "one token":
        stamps[rng.randrange(len(stamps))] += step
    elif how == "early":
        stamps[changes[0] - 1] = stamps[changes[0]]
    elif how == "late":
        stamps[changes[0]] = stamps[changes[0] - 1]
    else:
        stamps[changes[-1] :] = [stamps[changes[-1] - 1]] * (len(stamps) - changes[-1])
    first = next(
        i for i, (ours, right) in enumerate(zip(stamps, sample.versions, strict=True)) if ours != right
    )
    return replace(sample, versions=stamps, digests=digests), how, first
