"""Asynchronous GRPO: SmolLM2-135M learns to write happy reviews, scored by a sentiment model.

As in DAPO it samples with top-p and leaves out groups whose rewards are all alike. It adds a KL term.

python examples/grpo.py
python examples/grpo.py --no-sync                     # the control: the engine never gets the updates
python examples/grpo.py --config configs/h100-1.yaml
"""

import argparse
import random
import sys
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from statistics import fmean, pstdev
from typing import Any

import records
import reference
import torch
from auditor import Auditor, audit_summary
from evaluation import Evaluator
from learner import Learner, load_policy, take_groups
from serving import make_parser, open_client
from tasks import POLICY, TASKS, Row

from rollout import RolloutClient, RolloutError, Sampling

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def train(args: argparse.Namespace, client: RolloutClient, learner: Learner) -> None:
    log, checkpoint = records.open_run(args.out, args.resume)
    task, first = TASKS[args.task](), len(log["steps"])
    auditor = Auditor(load_policy(client.status().model).to(DEVICE), args.max_staleness + 1, log["audit"])
    evaluator, greedy = Evaluator(client, task, args.max_tokens), log.setdefault("greedy", [])
    if args.reference:
        score = reference.served(RolloutClient.connect(args.reference))
    else:
        score = reference.frozen(client.status().model, DEVICE)

    def is_telling(group: Any) -> bool:
        """It gets only the samples that did not fail. A group whose rewards are all alike teaches nothing."""
        group.rewards = task.rewards(group)
        group.set_rewards(group.rewards)
        return max(group.rewards) - min(group.rewards) > 1e-5

    def sync(step: int) -> dict[str, float | None]:
        report, weights = learner.sync(step), learner.copy_weights()
        changed = changed_in_bfloat16(auditor.latest, weights) if auditor.latest else None
        auditor.hold(report.version, weights)
        return {**report.metrics(), "changed": changed}

    if checkpoint:
        learner.load(checkpoint)
    sync(first)  # a running service may hold any weights
    if not checkpoint:
        log["before"] = evaluator.sampled(args.eval_samples, args.seed + 1)

    sampling = Sampling(n=args.group_size, max_tokens=args.max_tokens, top_p=args.top_p, seed=args.seed)
    # A sync comes between taking a batch and training on it, so the stream gets one version less of staleness.
    stream = client.stream(
        endless(task.prompts, args.seed),
        sampling,
        max_staleness=args.max_staleness - 1,
        batch_size=args.groups,
        keep=is_telling,
        record=args.out / "record",
    )
    with stream:
        if checkpoint:
            stream.load_state_dict(log["stream"])
        for step in range(first, args.steps):
            groups = take_groups(stream, args.groups)
            samples = [sample for group in groups for sample in group]
            advantages = [
                (r - fmean(g.rewards)) / (pstdev(g.rewards) + 0.01) for g in groups for r in g.rewards
            ]
            # Taking a batch started the next one. So the last step's weights arrive in mid-generation, even
            # where the engines are faster than the trainer and would be idle by the end of the update.
            synced = sync(step) if step > first and not args.no_sync else {}
            if step % args.eval_every == 0:
                evaluator.begin_greedy()
            auditor.check(samples)
            version = client.version
            ages = [version - stamp for sample in samples for stamp in sample.versions]
            row = learner.update(samples, advantages, score(samples), args.kl) | {
                "version": version,
                "prompts": [group.prompt_index for group in groups],
                "samples": len(samples),
                "crossed": sum(len(set(sample.versions)) > 1 for sample in samples),
                "mean_staleness": fmean(ages),
                "max_staleness": max(ages),
                **synced,
            }
            greedy += evaluator.collect()
            log["stream"] = stream.state_dict()
            records.add_step(args.out, log, args.steps, row | stream.metrics(), PROGRESS)
            if (step + 1) % args.save_every == 0 or step + 1 == args.steps:
                auditor.wait()
                records.write_checkpoint(args.out, log, learner.save)

    if not args.no_sync:
        learner.sync(args.steps)
    log["after"] = evaluator.sampled(args.eval_samples, args.seed + 2)
    log |= {name: sum(row[name] for row in log["steps"]) for name in ("samples", "crossed")}
    records.write_log(args.out, log)
    records.plot(args.out, log)
    learner.export(args.out / "policy")
    print(SUMMARY.format(**log, audited=audit_summary(log["audit"]), out=args.out))


def changed_in_bfloat16(old: dict[str, torch.Tensor], new: dict[str, torch.Tensor]) -> float:
    """The share of the weights that differ as a bfloat16 engine holds them. A delta sends only those."""
    changed = sum(int((old[name].bfloat16() != weight.bfloat16()).sum()) for name, weight in new.items())
    return changed / sum(weight.numel() for weight in new.values())


def endless(rows: list[Row], seed: int) -> Iterator[Row]:
    shuffler = random.Random(seed)
    while True:
        yield from shuffler.sample(rows, len(rows))


PROGRESS = "KL {kl:.2f}  crossed {crossed:2}/{samples}  ratio {min_ratio:.2f} to {max_ratio:.2f}  "
SUMMARY = """
Reward on unseen prompts: {before[reward]:.3f} (± {before[standard_error]:.3f}) before, \
{after[reward]:.3f} (± {after[standard_error]:.3f}) after
Trajectories that crossed versions: {crossed} of {samples}
{audited}
The log, the record, the plot and the policy are in {out}"""


def parse(argv: list[str] | None, description: str | None) -> argparse.Namespace:
    parser = make_parser(description)
    parser.add_argument("--task", choices=TASKS, default="sentiment")
    parser.add_argument("--out", type=Path, help="default: runs/grpo, or runs/grpo-no-sync")
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--top-p", type=float, default=0.95)
    parser.add_argument("--kl", type=float, default=0.02, help="the weight of the KL term (0.02)")
    parser.add_argument("--reference", metavar="NAME", help="a running service, in place of a frozen copy")
    parser.add_argument("--seed", type=int, default=0)
    counts = {
        "steps": (20, "optimizer steps in all"),
        "groups": (4, "prompts in a step"),
        "group_size": (8, "samples of each prompt"),
        "max_tokens": (16, "tokens in a sample"),
        "max_staleness": (2, "versions by which a token may trail the weights that train on it"),
        "eval_samples": (320, "samples in each evaluation"),
        "eval_every": (4, "steps between greedy evaluations"),
        "save_every": (10, "steps between checkpoints"),
    }
    for name, (default, text) in counts.items():
        parser.add_argument(
            f"--{name.replace('_', '-')}", type=int, default=default, help=f"{text} ({default})"
        )
    either = parser.add_mutually_exclusive_group()
    either.add_argument("--no-sync", action="store_true", help="train, but never send the updates")
    either.add_argument("--resume", action="store_true", help="go on from the checkpoint in --out")
    args = parser.parse_args(argv)
    for name in counts:
        if getattr(args, name) < (least := 2 if name == "group_size" else 1):
            parser.error(f"--{name.replace('_', '-')} must be at least {least}")
    args.out = args.out or Path("runs/grpo-no-sync" if args.no_sync else "runs/grpo")
    records.find_checkpoint(args.out, args.resume)  # refuse a wrong folder before any engine starts
    return args


def main(argv: list[str] | None = None) -> None:
    args = parse(argv, __doc__)
    with open_client(args, POLICY) as client:
        if DEVICE == "cuda" and (gpus := client.trainer_gpus()):
            torch.cuda.set_device(gpus[0])
        model = load_policy(client.status().model).to(DEVICE)
        with closing(Learner(client, model, args.lr)) as learner:
            train(args, client, learner)


if __name__ == "__main__":
    try:
        main()
    except RolloutError as error:
        sys.exit(f"error: {error}")
