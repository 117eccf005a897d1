"""One rollout of a verifiers environment, in which a user speaks after each reply. It prints the reward.

python verifiers_agent.py URL MODEL TIMEOUT TASK, with the key in $GATEWAY_KEY
"""

import asyncio
import sys
from pathlib import Path

import verifiers.v1 as vf


class NoteTask(vf.Task):
    @vf.reward(weight=1.0)
    async def finished(self, trace: vf.Trace) -> float:
        return float("Done" in trace.last_reply)


async def main(url, model, timeout, task):
    client = {"type": "eval", "base_url": url, "api_key_var": "GATEWAY_KEY", "timeout": {"read": timeout}}
    config = vf.AgentConfig(
        model=model, client=client, harness={"id": "null"}, runtime={"type": "subprocess"}
    )
    async with vf.make_agent(config) as agent, agent.interaction(NoteTask(vf.TaskData(idx=0))) as talk:
        for words in (task, Path("note.txt").read_text(), "Go on.", "Finish."):  # noqa: ASYNC240
            await talk.turn(words)
    assert talk.trace.ok, talk.trace.errors
    print(f"reward {talk.trace.reward}")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
