"""OpenHands' default agent, without its browser, on one task in the working folder.

python openhands_agent.py URL KEY TIMEOUT MODEL TASK
"""

import os
import sys

from openhands.sdk import LLM, Conversation
from openhands.tools.preset.default import get_default_agent

if __name__ == "__main__":
    url, key, timeout, model, task = sys.argv[1:]
    llm = LLM(model=model, base_url=url, api_key=key, timeout=int(timeout))
    conversation = Conversation(get_default_agent(llm, cli_mode=True), workspace=os.getcwd())
    conversation.send_message(task)
    conversation.run()
    conversation.close()
