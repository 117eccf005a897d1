"""On-policy distillation: SmolLM2-135M samples answers, and learns from how SmolLM2-135M-Instruct scores them.

python examples/distill.py
python examples/distill.py --connect student --teacher NAME_OF_A_RUNNING_SERVICE
"""

import random
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import records
import reference
import torch
from learner import Learner, load_policy, take_groups
from matplotlib.figure import Figure
from serving import make_parser, open_client
from tasks import POLICY, SUBJECTS

from rollout import RolloutClient, RolloutError, RolloutService, Sampling, ServiceConfig

TEACHER = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["What is a {}?", "Describe a good {}.", "How do I choose a {}?", "Why do people like a {}?"]
CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"  # the teacher's form; the student has no template


def main(argv: list[str] | None = None) -> list[float]:
    parser = make_parser(__doc__)
    parser.add_argument("--teacher", metavar="NAME", help="a running service with the student's vocabulary")
    parser.add_argument("--out", type=Path, default=Path("runs/distill"))
    parser.add_argument("--lr", type=float, default=1e-4)
    for name, default in (("--steps", 16), ("--batch", 16), ("--max-tokens", 16)):
        parser.add_argument(name, type=int, default=default)
    args = parser.parse_args(argv)
    prompts = [
        CHAT.format(question.format(subject)) for subject in SUBJECTS.split() for question in QUESTIONS
    ]
    rng, (log, _) = random.Random(0), records.open_run(args.out)

    with ExitStack() as stack:
        student = stack.enter_context(open_client(args, POLICY))
        if args.teacher:
            teacher = RolloutClient.connect(args.teacher)
        else:
            config = ServiceConfig(
                model=TEACHER, name="teacher", max_model_len=1024, dtype=args.dtype or "auto"
            )
            teacher = stack.enter_context(RolloutService.start(config)).client()
        gpus = student.trainer_gpus() or [0]
        model = load_policy(student.status().model).to(gpus[0] if torch.cuda.is_available() else "cpu")
        learner = stack.enter_context(closing(Learner(student, model, args.lr)))
        learner.sync(0)  # a running service may hold any weights
        endless, sampling = (
            iter(lambda: rng.choice(prompts), None),
            Sampling(max_tokens=args.max_tokens, seed=0),
        )
        stream = stack.enter_context(
            student.stream(endless, sampling, batch_size=args.batch, record=args.out / "record")
        )
        for step in range(1, args.steps + 1):
            samples = [sample for group in take_groups(stream, args.batch) for sample in group]
            # There is no reward: the KL term towards the teacher is the whole loss.
            row = learner.update(samples, [0.0] * len(samples), reference.served(teacher)(samples), 1.0)
            row |= learner.sync(step).metrics() | stream.metrics()
            records.add_step(args.out, log, args.steps, row, "KL to the teacher {kl:.3f} nats a token  ")
        learner.export(args.out / "policy")

    curve = [row["kl"] for row in log["steps"]]
    axes = (figure := Figure(figsize=(5, 3.4), layout="constrained")).subplots()
    axes.plot(range(1, len(curve) + 1), curve, ".-")
    axes.set(title="KL from the student to the teacher", xlabel="step", ylabel="nats a token", ylim=(0, None))
    figure.savefig(args.out / "curve.png", dpi=120)
    return curve


if __name__ == "__main__":
    try:
        main()
    except RolloutError as error:
        sys.exit(f"error: {error}")
