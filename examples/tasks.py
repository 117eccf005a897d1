"""What the policy is asked, and how its answers are scored."""

import string
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from rollout import Trajectory

POLICY = "HuggingFaceTB/SmolLM2-135M"
JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

OPENINGS = [
    "Honestly, the {} was",
    "Frankly, this {} is",
    "The {} was just",
    "Critics said the {} was",
    "After a while the {} felt",
    "The {} turned out to be",
    "To be blunt, the {} is",
    "The {} left me feeling",
]
SUBJECTS = (
    "movie book play album game show hotel meal lecture trip party novel "
    "story class museum service script course tour food acting ending speech sequel"
)
UNSEEN_SUBJECTS = "film concert restaurant series workshop"

Row = dict[str, Any]
"""As in verl's datasets. Every key but `prompt` comes back as a sample's `metadata`."""


class Task(NamedTuple):
    """The prompts to train on, the prompts to evaluate on, and the reward function."""

    prompts: list[Row]
    unseen: list[Row]
    """For evaluation only."""
    reward: Callable[[list[str], list[str]], list[float]]
    """Takes prompts and their completions, and returns scores between 0 and 1."""

    def rewards(self, samples: list[Trajectory]) -> list[float]:
        parts = [samples[at : at + 32] for at in range(0, len(samples), 32)]
        texts = (([t.metadata["extra_info"]["text"] for t in part], [t.text for t in part]) for part in parts)
        return [value for prompts, completions in texts for value in self.reward(prompts, completions)]


def sentiment() -> Task:
    """Finish a doubtful review on a positive note. The reward is the judge's probability of POSITIVE."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(JUDGE)
    judge = AutoModelForSequenceClassification.from_pretrained(JUDGE).to(device)

    @torch.no_grad()
    def reward(prompts: list[str], completions: list[str]) -> list[float]:
        texts = [prompt + completion for prompt, completion in zip(prompts, completions, strict=True)]
        inputs = tokenizer(texts, padding=True, truncation=True, return_tensors="pt").to(device)
        logits = judge(input_ids=inputs.input_ids, attention_mask=inputs.attention_mask).logits
        return logits.softmax(-1)[:, judge.config.label2id["POSITIVE"]].tolist()

    return Task(_reviews(SUBJECTS), _reviews(UNSEEN_SUBJECTS), reward)


def letters() -> Task:
    """A toy that needs no judge, and that a tiny random model can learn: write nothing but letters."""

    def reward(prompts: list[str], completions: list[str]) -> list[float]:
        return [
            sum(char in string.ascii_letters for char in text) / max(len(text), 1) for text in completions
        ]

    return Task(_rows("letters", SUBJECTS.split()), _rows("letters", UNSEEN_SUBJECTS.split()), reward)


def _reviews(subjects: str) -> list[Row]:
    return _rows("reviews", [opening.format(subject) for subject in subjects.split() for opening in OPENINGS])


def _rows(source: str, texts: list[str]) -> list[Row]:
    return [{"prompt": text, "data_source": source, "extra_info": {"text": text}} for text in texts]


TASKS = {"sentiment": sentiment, "letters": letters}
