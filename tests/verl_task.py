"""A user's files for verl: a reward, a tool, and a parser that lets a model with random weights call it."""

import asyncio

from verl.experimental.agent_loop.tool_parser import FunctionCall, ToolParser
from verl.tools.function_tool import function_tool


def compute_score(solution_str, **_):
    return sum(map(ord, solution_str)) % 7 / 7


@function_tool
async def look() -> str:
    """Look around."""
    await asyncio.sleep(0.2)
    return "a wall"


@ToolParser.register("always")
class AlwaysCalls(ToolParser):
    @property
    def stop_token_ids(self):
        return list(range(40, 80))

    async def extract_tool_calls(self, responses_ids, tools=None):
        return self.tokenizer.decode(responses_ids), [FunctionCall(name="look", arguments="{}")]
