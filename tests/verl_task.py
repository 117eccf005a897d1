"""A user's files for verl: a reward, a tool, a parser that lets a model with random weights call it, and a callback."""

import asyncio
from pathlib import Path

from verl.experimental.agent_loop.tool_parser import FunctionCall, ToolParser
from verl.tools.function_tool import function_tool
from verl.trainer.ppo.checkpoint_callback import CheckpointCallback

from rollout import RolloutClient
from tests.waiting import until


def compute_score(solution_str, **_):
    return sum(map(ord, solution_str)) % 7 / 7


@function_tool
async def look() -> str:
    """Look around."""
    await asyncio.to_thread(Path("called").touch)
    await asyncio.to_thread(until, lambda: not Path("hold").exists(), 600)
    return "a wall"


@ToolParser.register("always")
class AlwaysCalls(ToolParser):
    @property
    def stop_token_ids(self):
        return list(range(40, 80))

    async def extract_tool_calls(self, responses_ids, tools=None):
        return self.tokenizer.decode(responses_ids), [FunctionCall(name="look", arguments="{}")]


class ExpectsSleep(CheckpointCallback):
    """verl saves between a step's training and its sync."""

    def on_save(self, checkpoint_dir, **_):
        Path(checkpoint_dir, "asleep").write_text(str(RolloutClient.connect("turns").status().asleep))
