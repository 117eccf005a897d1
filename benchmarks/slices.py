"""Times rivals in alternating slices, so that a machine whose speed drifts slows all of them alike."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import psutil

from benchmarks.common import interleave
from rollout import cluster

SLICE_S = 0.15


class Rival(NamedTuple):
    work: Callable[[], int]
    """Returns how many tokens it made. All that takes time must happen in `pids` and their descendants."""
    pids: Sequence[int]


def can_slice(device: str) -> bool:
    """Only processes on this machine's CPUs can be stopped between slices."""
    return device == "cpu" and len(cluster.live_nodes()) == 1


def race(rivals: Mapping[str, Rival], rounds: int, device: str) -> dict[str, list[float]]:
    """Tokens/s in each round: in slices where that can be done, and otherwise batch by batch."""
    if can_slice(device):
        return in_slices(rivals, rounds)
    return interleave({name: functools.partial(_rate, rival.work) for name, rival in rivals.items()}, rounds)


def _rate(work: Callable[[], int]) -> float:
    began = time.perf_counter()
    return work() / (time.perf_counter() - began)


def in_slices(rivals: Mapping[str, Rival], rounds: int) -> dict[str, list[float]]:
    """Tokens/s in each round, after one that is thrown away. Only one rival's processes are running at any time."""
    rates: dict[str, list[float]] = {name: [] for name in rivals}
    names = list(rivals)
    for number in range(-1, rounds):
        turn = number % len(names)
        for name, rate in _round({name: rivals[name] for name in names[turn:] + names[:turn]}).items():
            rates[name] += [rate] * (number >= 0)
    return rates


def _round(rivals: Mapping[str, Rival]) -> dict[str, float]:
    seconds = dict.fromkeys(rivals, 0.0)
    families = {
        name: [each for pid in rival.pids for each in cluster.family(psutil.Process(pid))]
        for name, rival in rivals.items()
    }
    with concurrent.futures.ThreadPoolExecutor(len(rivals)) as pool, contextlib.ExitStack() as stack:
        for family in families.values():
            stack.callback(_each, family, psutil.Process.resume)
            _each(family, psutil.Process.suspend)
        works: dict[str, concurrent.futures.Future[int]] = {}
        for name in itertools.cycle(rivals):
            if len(works) == len(rivals) and all(work.done() for work in works.values()):
                break
            if name not in works or not works[name].done():
                began = time.perf_counter()
                _each(families[name], psutil.Process.resume)
                works[name] = works.get(name) or pool.submit(rivals[name].work)
                concurrent.futures.wait([works[name]], SLICE_S)
                _each(families[name], psutil.Process.suspend)
                seconds[name] += time.perf_counter() - began
    return {name: works[name].result() / seconds[name] for name in rivals}


def _each(processes: Sequence[psutil.Process], signal: Callable[[psutil.Process], None]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            signal(process)
