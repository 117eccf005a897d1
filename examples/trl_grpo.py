"""The task of grpo.py, trained by TRL's GRPOTrainer on the service. It needs the `trl` extra.

python examples/trl_grpo.py
python examples/trl_grpo.py --lora 8 --lr 1e-3 --colocate
torchrun --nproc-per-node 2 examples/trl_grpo.py --connect rollout    # after `rollout up CONFIG`
"""

import os
import sys
from typing import Any

import torch
from datasets import Dataset
from serving import make_parser, open_client
from tasks import POLICY, TASKS
from trl import GRPOConfig

from rollout import RolloutError
from trainer_bridge.trl import RolloutGRPOTrainer


def main(argv: list[str] | None = None) -> RolloutGRPOTrainer:
    parser = make_parser(__doc__)
    parser.add_argument("--task", choices=TASKS, default="sentiment")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--lr", type=float, default=3e-5)
    parser.add_argument("--out", default="runs/trl")
    parser.add_argument("--lora", type=int, metavar="RANK", help="train an adapter, and push it alone")
    parser.add_argument("--colocate", action="store_true", help="take turns with the engines on their GPUs")
    args = parser.parse_args(argv)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not args.connect:
        parser.error("several ranks share one service: start it with `rollout up`, and pass --connect")

    def reward(prompts: list[str], completions: list[str], **_: Any) -> list[float]:
        return task.reward(prompts, completions)

    on_gpu = torch.cuda.is_available()
    config = GRPOConfig(
        args.out,
        max_steps=args.steps,
        learning_rate=args.lr,
        per_device_train_batch_size=32,
        num_generations=8,
        max_completion_length=16,
        model_init_kwargs={"dtype": "float32"},
        use_cpu=not on_gpu,
        bf16=on_gpu,
        activation_checkpointing=False,
        logging_steps=1,
        report_to="none",
    )
    task = TASKS[args.task]()
    needs: dict[str, Any] = {"colocate": args.colocate}
    lora: dict[str, Any] = {}
    if args.lora:
        from peft import LoraConfig

        needs["lora"] = {"max_rank": args.lora}
        lora = {"peft_config": LoraConfig(r=args.lora, target_modules="all-linear"), "adapter": args.task}
    with open_client(args, POLICY, **needs) as client:
        dataset = Dataset.from_list(task.prompts)
        trainer = RolloutGRPOTrainer(client.status().model, reward, config, dataset, client=client, **lora)
        trainer.train()
    return trainer


if __name__ == "__main__":
    try:
        main()
    except RolloutError as error:
        sys.exit(f"error: {error}")
