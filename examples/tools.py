"""Multi-turn episodes in which the model looks up stock with JSON tool calls, and then answers.

python examples/tools.py

A JSON schema constrains every call. Each episode ends as one audited trajectory, masked for training.
"""

import asyncio
import json
import sys
from typing import Any

from serving import make_parser, open_client
from transformers import AutoModelForCausalLM, AutoTokenizer

from rollout import RolloutClient, RolloutError, Sampling, Trajectory
from rollout.alignment import audit
from trainer_bridge import TrainerBridge, padded_batch

STOCK = {"bolts": 7, "nuts": 3, "gears": 9, "pins": 4}
RULES = 'Reply in JSON. {"tool": "stock", "item": NAME} counts an item. {"tool": "answer", "count": N} ends.'


def tool(name: str, **arguments: Any) -> dict[str, Any]:
    fields = {"tool": {"const": name}, **arguments}
    return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}


LOOK_UP = tool("stock", item={"enum": list(STOCK)})
ANSWER = tool("answer", count={"type": "integer", "minimum": 0, "maximum": 99})
TURNS = [LOOK_UP, {"anyOf": [LOOK_UP, ANSWER]}, ANSWER]
"""What each turn allows: look first, and answer by the third."""


async def play(client: RolloutClient, index: int, sample: int) -> tuple[Trajectory, list[Any], float]:
    """One episode: its trajectory, its calls and its reward."""
    item = list(STOCK)[index]
    chat = [{"role": "system", "content": RULES}, {"role": "user", "content": f"How many {item} are there?"}]
    episode = client.episode(chat, max_tokens=384, prompt_index=index, sample_index=sample)
    calls = []
    for schema in TURNS:
        turn = await episode.agenerate(Sampling(json_schema=schema, max_tokens=128, seed=len(calls)))
        if turn.error:  # a reward of 0 would blame the model
            raise RolloutError(f"a turn failed: {turn.error}")
        if turn.finish_reason != "stop":  # the turn was cut short, so its JSON is incomplete
            break
        calls.append(call := json.loads(turn.text))
        if call["tool"] == "answer":
            return episode.trajectory(), calls, float(call["count"] == STOCK[item])
        episode.observe({"role": "tool", "content": json.dumps({call["item"]: STOCK[call["item"]]})})
    return episode.trajectory(), calls, 0.0


async def play_all(client: RolloutClient, samples: int) -> list[tuple[Trajectory, list[Any], float]]:
    return await asyncio.gather(*(play(client, i, j) for i in range(len(STOCK)) for j in range(samples)))


def main(argv: list[str] | None = None) -> list[Trajectory]:
    parser = make_parser(__doc__)
    parser.add_argument("--samples", type=int, default=2, help="episodes for each question (2)")
    args = parser.parse_args(argv)
    if args.samples < 1:
        parser.error("--samples must be at least 1")
    with open_client(args, "HuggingFaceTB/SmolLM2-135M-Instruct") as client:
        name = client.status().model
        model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
        with TrainerBridge(client, model) as bridge:  # a running service may hold any weights
            version = bridge.sync().version
        played = asyncio.run(play_all(client, args.samples))

    for trajectory, calls, reward in played:
        print(f"{list(STOCK)[trajectory.prompt_index]:6} reward {reward:.0f}  {json.dumps(calls)}")
    trajectories = [trajectory for trajectory, _, _ in played]
    sampled, total = (
        int(padded_batch(trajectories).loss_mask.sum()),
        sum(len(t.token_ids) for t in trajectories),
    )
    print(f"{sampled} of the {total} tokens after the prompts are in the loss mask")
    report = audit(trajectories, {version: model}, tokenizer=AutoTokenizer.from_pretrained(name))
    if not report.ok:
        raise RolloutError(report.summary())
    print(report.summary())
    return trajectories


if __name__ == "__main__":
    try:
        main()
    except RolloutError as error:
        sys.exit(f"error: {error}")
