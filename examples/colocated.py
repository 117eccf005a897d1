"""GRPO in which trainer and engines take turns on the same GPUs. Unfinished samples carry on after each step.

python examples/colocated.py
torchrun --nproc-per-node 8 examples/colocated.py --config configs/h100-8-colocated.yaml
"""

import argparse
import itertools
import os
import sys
from contextlib import closing

import grpo_fsdp
from learner import Learner, load_policy, score_groups, take_groups
from serving import make_parser, open_client
from tasks import POLICY, TASKS

from rollout import RolloutClient, RolloutError, Sampling, Trajectory


def train(args: argparse.Namespace, client: RolloutClient, learner: Learner) -> list[Trajectory]:
    task, used = TASKS[args.task](), []
    sampling = Sampling(n=args.group_size, max_tokens=args.max_tokens, seed=0)
    # The stream keeps a step's groups in flight beyond this one's. Sleep keeps them, with the tokens that they have.
    with client.stream(
        itertools.cycle(task.prompts), sampling, max_staleness=1, batch_size=args.groups
    ) as stream:
        for step in range(1, args.steps + 1):
            groups = take_groups(stream, args.groups)
            client.sleep()
            samples = [sample for group in groups for sample in group]
            learner.update(samples, score_groups(groups, task.rewards))
            learner.free_memory()
            report = learner.sync(step)
            client.wake()
            used += samples
            print(
                f"step {step}: reward {stream.metrics()['reward/mean']:.3f}, "
                f"{sum(len(set(sample.versions)) > 1 for sample in samples)} samples crossed a sleep, "
                f"sync over {report.transport} in {report.total_s:.2f} s",
                flush=True,
            )
    return used


def main(argv: list[str] | None = None) -> list[Trajectory]:
    parser = make_parser(__doc__)
    parser.add_argument("--task", choices=TASKS, default="sentiment")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--groups", type=int, default=4, help="prompts in a step")
    parser.add_argument("--group-size", type=int, default=8)
    parser.add_argument("--max-tokens", type=int, default=16)
    parser.add_argument("--lr", type=float, default=3e-5)
    args = parser.parse_args(argv)
    if "LOCAL_RANK" in os.environ:
        grpo_fsdp.run(args, train, colocate=True)
        return []
    with open_client(args, POLICY, colocate=True) as client:
        model = load_policy(client.status().model).to(grpo_fsdp.DEVICE)
        with closing(Learner(client, model, args.lr)) as learner:
            return train(args, client, learner)


if __name__ == "__main__":
    try:
        main()
    except RolloutError as error:
        sys.exit(f"error: {error}")
