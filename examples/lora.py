"""GRPO on a LoRA adapter, which is pushed alone. The base serves beside it, as the reference of a KL term.

python examples/lora.py
python examples/lora.py --connect rollout --adapter mine    # several trainers can share a service that has `lora`
"""

import itertools
import sys
from contextlib import closing
from pathlib import Path

import records
import torch
from learner import Learner, load_policy, score_groups, take_groups
from peft import LoraConfig, get_peft_model
from reference import served
from serving import make_parser, open_client
from tasks import POLICY, TASKS

from rollout import RolloutError, Sampling

PROGRESS = "KL {kl:.3f}  {sync/sent_bytes:,.0f} bytes synced in {sync/total_s:.3f} s  "


def main(argv: list[str] | None = None) -> records.Log:
    parser = make_parser(__doc__)
    parser.add_argument("--adapter", default="policy", help="its name in the service")
    parser.add_argument("--rank", type=int, default=8)
    parser.add_argument("--task", choices=TASKS, default="sentiment")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--groups", type=int, default=4, help="prompts in a step")
    parser.add_argument("--group-size", type=int, default=8)
    parser.add_argument("--max-tokens", type=int, default=16)
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--kl", type=float, default=0.01, help="the weight of the KL term")
    parser.add_argument("--out", default="runs/lora", help="gets the adapter, and OUT-log the log and record")
    args = parser.parse_args(argv)
    folder = Path(f"{Path(args.out)}-log")  # saving the adapter replaces its whole folder
    task, (log, _) = TASKS[args.task](), records.open_run(folder)
    sampling = Sampling(n=args.group_size, max_tokens=args.max_tokens, seed=0, adapter=args.adapter)
    with open_client(args, POLICY, lora={"max_rank": args.rank}) as client:
        device = f"cuda:{[*client.trainer_gpus(), 0][0]}" if torch.cuda.is_available() else "cpu"
        lora = LoraConfig(r=args.rank, lora_alpha=2 * args.rank, target_modules="all-linear")
        model = get_peft_model(load_policy(client.status().model), lora).to(device)
        with closing(Learner(client, model, args.lr, adapter=args.adapter)) as learner:
            learner.sync(0)  # the service learns the name from its first push
            rows, record = itertools.cycle(task.prompts), folder / "record"
            with client.stream(rows, sampling, batch_size=args.groups, record=record) as stream:
                for step in range(1, args.steps + 1):
                    groups = take_groups(stream, args.groups)
                    samples = [sample for group in groups for sample in group]
                    reference = served(client)(samples)  # the base's logprobs
                    row = learner.update(samples, score_groups(groups, task.rewards), reference, args.kl)
                    row |= learner.sync(step).metrics() | stream.metrics()
                    records.add_step(folder, log, args.steps, row, PROGRESS)
            learner.export(args.out)
    return log


if __name__ == "__main__":
    try:
        main()
    except RolloutError as error:
        sys.exit(f"error: {error}")
