"""The task of grpo.py, trained by TRL's AsyncGRPOTrainer as it comes. Of the service it knows only a URL.

rollout up configs/h100-8.yaml
rollout gateway --trainer-port 8001    # prints the URL
CUDA_VISIBLE_DEVICES=0 python examples/trl_async_grpo.py URL

It trains the model that the service has. The trainer needs a GPU, and the `trl` extra.
"""

import argparse
import functools
from statistics import mean
from typing import Any

import requests
import torch
from datasets import Dataset
from tasks import TASKS
from transformers import AutoTokenizer
from trl import AsyncGRPOConfig, AsyncGRPOTrainer

_PLAIN_TEXT = "{% for message in messages %}{{ message.content }}{% endfor %}"
"""This trainer takes only chats, and the task is to go on with a text."""


@functools.cache
def load_task(name: str) -> Any:
    return TASKS[name]()


def reward(prompts: list[Any], completions: list[Any], task: list[str], **_: Any) -> list[float]:
    """It runs in TRL's rollout process."""
    return load_task(task[0]).reward(
        *([chat[0]["content"] for chat in each] for each in (prompts, completions))
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("url", help="what `rollout gateway --trainer-port` printed")
    parser.add_argument("--task", choices=TASKS, default="sentiment")
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--lr", type=float, default=5e-5, help="0 is the control")
    parser.add_argument("--out", default="runs/trl-async")
    args = parser.parse_args()

    on_gpu = torch.cuda.is_available()
    config = AsyncGRPOConfig(
        args.out,
        vllm_server_base_url=args.url,
        max_steps=args.steps,
        learning_rate=args.lr,
        token_budget=576,  # about 32 samples a step
        num_generations=8,
        max_completion_length=16,
        max_staleness=2,
        use_cpu=not on_gpu,
        bf16=on_gpu,
        activation_checkpointing=False,
        save_strategy="no",
        report_to="none",
    )
    model = requests.get(f"{args.url}/v1/models", timeout=60).json()["data"][0]["id"]
    tokenizer = AutoTokenizer.from_pretrained(model, chat_template=_PLAIN_TEXT)
    chats = [[{"role": "user", "content": row["prompt"]}] for row in load_task(args.task).prompts]
    dataset = Dataset.from_dict({"prompt": chats, "task": [args.task] * len(chats)}).shuffle(seed=0)
    trainer = AsyncGRPOTrainer(model, reward, config, dataset, tokenizer)
    trainer.train()
    rewards = [step["reward"] for step in trainer.state.log_history if "reward" in step]
    print(
        f"Mean reward: {mean(rewards[:3]):.3f} in the first three logs, {mean(rewards[-3:]):.3f} in the last three"
    )


if __name__ == "__main__":
    main()
