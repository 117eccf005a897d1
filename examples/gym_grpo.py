"""GRPO on an environment of reasoning-gym, which makes the questions and scores the answers.

pip install reasoning-gym
python examples/gym_grpo.py
python examples/gym_grpo.py --control     # the same questions, with no update
python examples/gym_grpo.py --task gcd --settings '{"max_value": 50}'

The model goes on from the question, and the rest of that line is its answer.
Most tasks give part of the reward to a right answer among other words.
"""

import argparse
import json
import sys
from contextlib import closing
from pathlib import Path
from statistics import fmean
from typing import Any

import reasoning_gym
import records
import torch
from auditor import Auditor, audit_summary
from learner import Learner, load_policy, score_groups, take_groups
from serving import make_parser, open_client

from rollout import RolloutClient, RolloutError, Sampling, Trajectory

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SETTINGS = {"chain_sum": {"min_terms": 2, "max_terms": 2, "min_digits": 1, "max_digits": 1}}
"""Easy enough for a model of 135M. Other tasks have reasoning-gym's defaults."""


class Environment:
    """One task's questions as rows, split so that no `unseen` question is among the `training` ones."""

    def __init__(self, task: str, settings: dict[str, Any], unseen: int, training: int, seed: int) -> None:
        self._dataset = reasoning_gym.create_dataset(
            task, seed=seed, size=8 * (unseen + training), **settings
        )
        self._entries = {entry["question"]: entry for entry in self._dataset}
        if len(self._entries) < unseen + training:
            raise RolloutError(f"{task} gave only {len(self._entries)} different questions: ask for fewer")
        rows = [{"prompt": question, "question": question} for question in self._entries]
        self.unseen, self.training = rows[:unseen], rows[unseen:]

    def score(self, sample: Trajectory) -> float:
        return self._dataset.score_answer(sample.text.strip(), self._entries[sample.metadata["question"]])


def evaluate(client: RolloutClient, environment: Environment, sampling: Sampling) -> dict[str, float]:
    samples = client.generate(environment.unseen, sampling)
    if error := next(filter(None, (sample.error for sample in samples)), None):
        raise RolloutError(f"a sample of the evaluation failed: {error}")
    scores = list(map(environment.score, samples))
    return {"reward": fmean(scores), "solved": fmean(score == 1 for score in scores)}


def train(
    args: argparse.Namespace, client: RolloutClient, environment: Environment, learner: Learner
) -> dict[str, Any]:
    def sampling(seed: int, n: int) -> Sampling:
        return Sampling(n=n, max_tokens=args.max_tokens, stop=["\n"], seed=args.seed + seed)

    log, _ = records.open_run(args.out)
    auditor = Auditor(load_policy(client.status().model).to(DEVICE), 3, log["audit"])
    auditor.hold(learner.sync(0).version, learner.copy_weights())  # a running service may hold any weights
    log["before"] = evaluate(client, environment, sampling(1, 4))
    with client.stream(
        environment.training, sampling(0, args.group_size), batch_size=args.groups, record=args.out / "record"
    ) as stream:
        for step in range(args.steps):
            groups = take_groups(stream, args.groups)
            advantages = score_groups(groups, lambda group: list(map(environment.score, group)))
            auditor.check(samples := [sample for group in groups for sample in group])
            if not args.control:
                learner.update(samples, advantages)
                auditor.hold(learner.sync(step + 1).version, learner.copy_weights())
            records.add_step(args.out, log, args.steps, stream.metrics())
    auditor.wait()
    return log | {"after": evaluate(client, environment, sampling(2, 4))}


def main(argv: list[str] | None = None) -> dict[str, Any]:
    parser = make_parser(__doc__)
    parser.add_argument("--task", default="chain_sum", help="its name in reasoning-gym (chain_sum)")
    parser.add_argument("--settings", type=json.loads, help="of the task, as a JSON object")
    parser.add_argument("--control", action="store_true", help="sample and audit, but never update")
    parser.add_argument("--lr", type=float, default=3e-5)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, help="default: runs/gym, or runs/gym-control")
    counts = {"steps": 16, "groups": 4, "group-size": 8, "max-tokens": 6, "eval-questions": 60}
    for name, default in counts.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"({default})")
    args = parser.parse_args(argv)
    if min(args.steps, args.groups, args.group_size - 1, args.max_tokens, args.eval_questions) < 1:
        parser.error("each count must be at least 1, and --group-size at least 2")
    args.out = args.out or Path("runs/gym-control" if args.control else "runs/gym")
    settings = SETTINGS.get(args.task, {}) if args.settings is None else args.settings
    try:
        environment = Environment(
            args.task, settings, args.eval_questions, args.steps * args.groups, args.seed
        )
    except (ValueError, TypeError, AssertionError) as error:
        parser.error(f"reasoning-gym refuses --task or --settings: {error}")
    with open_client(args, "HuggingFaceTB/SmolLM2-135M-Instruct") as client:
        if DEVICE == "cuda" and (gpus := client.trainer_gpus()):
            torch.cuda.set_device(gpus[0])
        with closing(Learner(client, load_policy(client.status().model).to(DEVICE), args.lr)) as learner:
            log = train(args, client, environment, learner)
    for when in ("before", "after"):
        print("Unseen questions {}: reward {reward:.3f}, {solved:.1%} solved".format(when, **log[when]))
    print(audit_summary(log["audit"]))
    records.write_log(args.out, log)
    return log


if __name__ == "__main__":
    try:
        main()
    except RolloutError as error:
        sys.exit(f"error: {error}")
