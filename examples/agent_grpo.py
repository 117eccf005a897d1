"""GRPO on the unmodified `openai` agent of stock_agent.py, through the gateway.

python examples/agent_grpo.py
python examples/agent_grpo.py --control     # the same tasks, with no update

The reward is 1 for the right count. The model can know it only if its first reply named the item.
"""

import argparse
import random
import sys
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from statistics import fmean, pstdev
from typing import Any

import records
import torch
from auditor import Auditor, audit_summary
from learner import Learner, load_policy
from openai import AsyncOpenAI
from serving import make_parser, open_client
from stock_agent import count_stock

from rollout import RolloutClient, RolloutError, Sampling
from rollout.gateway import Gateway, Session

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TRAINING = [
    "bolts",
    "nuts",
    "gears",
    "pins",
    "nails",
    "cups",
    "pens",
    "books",
    "lamps",
    "boxes",
    "eggs",
    "hats",
]
UNSEEN = ["spoons", "towels", "candles", "brushes", "socks", "plates"]
OPENAI = AsyncOpenAI(api_key="set for each session")


async def play(session: Session, task: dict[str, Any]) -> float:
    """This is all that the agent needs: a base URL and a key."""
    openai = OPENAI.with_options(base_url=session.base_url, api_key=session.api_key)
    answer = await count_stock(openai, session.model, task["item"], task["stock"])
    return float(answer == task["stock"][task["item"]])


def tasks(items: list[str], seed: int) -> Iterator[dict[str, Any]]:
    rng = random.Random(seed)
    while True:
        yield {"item": rng.choice(items), "stock": {item: rng.randrange(11, 100) for item in items}}


def evaluate(client: RolloutClient, gateway: Gateway, count: int, seed: int) -> float:
    unseen = islice(tasks(UNSEEN, seed), count)
    with client.stream(
        unseen, Sampling(seed=seed), max_staleness=None, agent=play, gateway=gateway
    ) as stream:
        return fmean(run.reward for group in stream for run in checked(group))


def checked(group: Any) -> list[Any]:
    """The runs that have a reward."""
    if group.error is not None:
        raise RolloutError(f"every run of a group failed: {group.error}")
    return [run for run in group.runs if run.error is None]


def train(
    args: argparse.Namespace, client: RolloutClient, gateway: Gateway, learner: Learner
) -> dict[str, Any]:
    log, _ = records.open_run(args.out)
    auditor = Auditor(load_policy(client.status().model).to(DEVICE), 3, log["audit"])
    auditor.hold(learner.sync(0).version, learner.copy_weights())  # a running service may hold any weights
    log |= {"before": evaluate(client, gateway, args.eval_samples, args.seed + 1), "crossed": 0}
    source, sampling = tasks(TRAINING, args.seed), Sampling(n=args.group_size, seed=args.seed)
    with client.stream(
        source, sampling, batch_size=args.groups, agent=play, gateway=gateway, record=args.out / "record"
    ) as stream:
        for step in range(args.steps):
            groups = list(map(checked, islice(stream, args.groups)))
            # The next batch has begun, so the weights arrive in mid-conversation.
            if step and not args.control:
                auditor.hold(learner.sync(step).version, learner.copy_weights())
            auditor.check(samples := [each for runs in groups for run in runs for each in run.trajectories])
            telling = [
                (sample, (run.reward - fmean(rewards)) / pstdev(rewards))
                for runs in groups
                if pstdev(rewards := [run.reward for run in runs])
                for run in runs
                for sample in run.trajectories
                if sample.finish_reason in ("stop", "length")  # not a turn that failed, and was retried
            ]
            if telling and not args.control:
                learner.update(*map(list, zip(*telling, strict=True)))
            log["crossed"] += sum(len(sample.digests) > 1 for sample in samples)
            records.add_step(args.out, log, args.steps, stream.metrics())
    auditor.wait()
    learner.sync(args.steps)
    after = evaluate(client, gateway, args.eval_samples, args.seed + 2)
    return log | {"after": after, "forks": gateway.stats()["forks"]}


def main(argv: list[str] | None = None) -> dict[str, Any]:
    parser = make_parser(__doc__)
    parser.add_argument("--control", action="store_true", help="sample and audit, but never update")
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, help="default: runs/agent, or runs/agent-control")
    for name, default in {"steps": 12, "groups": 4, "group-size": 8, "eval-samples": 200}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"({default})")
    args = parser.parse_args(argv)
    if min(args.steps, args.groups, args.group_size - 1, args.eval_samples) < 1:
        parser.error("each count must be at least 1, and --group-size at least 2")
    args.out = args.out or Path("runs/agent-control" if args.control else "runs/agent")
    with (
        open_client(args, "HuggingFaceTB/SmolLM2-135M-Instruct") as client,
        Gateway(client, history="sampled") as gateway,
    ):
        if DEVICE == "cuda" and (gpus := client.trainer_gpus()):
            torch.cuda.set_device(gpus[0])
        with closing(Learner(client, load_policy(client.status().model).to(DEVICE), args.lr)) as learner:
            log = train(args, client, gateway, learner)
    print(f"Reward on unseen items: {log['before']:.3f} before, {log['after']:.3f} after")
    print(f"Trajectories that crossed versions: {log['crossed']}. Forks: {log['forks'] or 'none'}")
    print(audit_summary(log["audit"]))
    records.write_log(args.out, log)
    return log


if __name__ == "__main__":
    try:
        main()
    except RolloutError as error:
        sys.exit(f"error: {error}")
