"""How to start each real agent against a gateway, and the replies that take it through a small task."""

import json
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

HERE = Path(__file__).parent
INSTALLED = HERE.parents[1] / ".venv"
TASK = "Read note.txt."
NOTE = "The heron stands in the reeds."
MODELS = ["policy", "claude-opus-5-6", "gpt-6.3-astra", "gpt-5.6"]
"""Ours, and the defaults of Claude Code, Codex and OpenHands."""
TIMEOUT_S = 15
"""Each client's own, in place of its 5 or 10 minutes."""
LITELLM = {"LITELLM_LOCAL_MODEL_COST_MAP": "True"}


def say(text):
    return f"<think>\nOne step more.\n</think>\n\n{text}"


def call(name, **arguments):
    return say(f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>")


@dataclass(frozen=True)
class Program:
    """`start(url, key)` gives its arguments and its environment. The URL has no `/v1`."""

    needs: tuple[str, ...]
    """Folders that `make` builds. The first has the executable."""
    executable: str
    start: Callable[[str, str], tuple[list, dict]]
    replies: list[str]
    hints: tuple[str, ...] = ()
    forks: dict[str, int] = field(default_factory=dict)
    opens_session: bool = False
    """It gets the gateway's key, and names a session of its own."""

    @property
    def path(self):
        return INSTALLED / self.needs[0] / self.executable

    @property
    def search_path(self):
        """The system's programs, with node for Codex's launcher and uv for verifiers."""
        node = Path(shutil.which("node") or "/usr/bin/node").parent
        return os.pathsep.join(map(str, [os.defpath, node, INSTALLED / "bin"]))


def claude_code(url, key, *options):
    return ["--print", TASK, *options, "--allowedTools", "Bash,Write,Edit"], {
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_AUTH_TOKEN": key,
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "API_TIMEOUT_MS": str(TIMEOUT_S * 1000),
    }


def codex(url, key, *options):
    settings = {
        "model_provider": "gateway",
        "model_providers.gateway.name": "gateway",
        "model_providers.gateway.base_url": f"{url}/v1",
        "model_providers.gateway.env_key": "GATEWAY_KEY",
        "model_providers.gateway.stream_idle_timeout_ms": TIMEOUT_S * 1000,
        "analytics.enabled": False,
    }
    config = [f"--config={name}={json.dumps(value)}" for name, value in settings.items()]
    return ["exec", "--skip-git-repo-check", *config, *options, TASK], {"GATEWAY_KEY": key}


def openhands(model):
    def start(url, key):
        arguments = [HERE / "openhands_agent.py", f"{url}/v1", key, str(TIMEOUT_S), model, TASK]
        return arguments, LITELLM | {"DO_NOT_TRACK": "1"}

    return start


def mini_swe_agent(url, key):
    timeout = ["--config", "mini.yaml", "--config", f"model.model_kwargs.timeout={TIMEOUT_S}"]
    return ["--model", "openai/policy", "--task", TASK, "--yolo", "--exit-immediately", *timeout], LITELLM | {
        "OPENAI_BASE_URL": f"{url}/v1",
        "OPENAI_API_KEY": key,
        "MSWEA_CONFIGURED": "1",
        "MSWEA_COST_TRACKING": "ignore_errors",
    }


def verifiers(url, key):
    """Its harness has uv build an environment at each start, here from the wheels that `make` fetched."""
    wheels = INSTALLED / "verifiers-wheels"
    return [HERE / "verifiers_agent.py", f"{url}/v1", "policy", str(TIMEOUT_S), TASK], {
        "GATEWAY_KEY": key,
        "UV_FIND_LINKS": str(wheels),
        "UV_DEFAULT_INDEX": wheels.as_uri(),
        "UV_PYTHON": str(INSTALLED / "verifiers/bin/python"),
    }


def with_our_model(start):
    return lambda url, key: start(url, key, "--model", "policy")


READ, LIST = "cat note.txt", "ls"
CLAUDE_CODE = [
    call("Bash", command=f"cd WORK && {READ}"),  # it sends each of these back changed
    call("Write", file_path="WORK/copy.txt", content="A heron.  \n"),
    call("Edit", file_path="WORK/copy.txt", old_string="heron", new_string="crane"),
    say("Done."),
]
CODEX_SCRIPTS = [
    *(
        call("functions__exec", input=f"text(await tools.exec_command({json.dumps({'cmd': command})}))")
        for command in (READ, LIST, "pwd")
    ),
    say("Done."),
]
CODEX = [*(call("exec_command", cmd=command) for command in (READ, LIST, "pwd")), say("Done.")]
OPENHANDS = [
    call("terminal", command=READ, security_risk="LOW"),
    call("file_editor", command="create", path="WORK/copy.txt", file_text="A heron.\n", security_risk="LOW"),
    call("terminal", command=LIST, security_risk="LOW"),
    call("finish", message="Done."),
]
MINI_SWE_AGENT = [
    call("bash", command=READ),
    call("bash", command=LIST),
    say("This reply has no call, so the agent drops it."),
    call("bash", command="echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"),
]
VERIFIERS = list(map(say, ["Show it to me.", "It is about a bird.", "A heron.", "Done."]))

PROGRAMS = {
    "claude-code": Program(("claude-code",), "node_modules/.bin/claude", claude_code, CLAUDE_CODE),
    "claude-code-our-model": Program(
        ("claude-code",), "node_modules/.bin/claude", with_our_model(claude_code), CLAUDE_CODE
    ),
    "codex": Program(
        ("codex",), "node_modules/.bin/codex", codex, CODEX_SCRIPTS, ("text.verbosity", "reasoning.context")
    ),
    "codex-our-model": Program(
        ("codex",),
        "node_modules/.bin/codex",
        with_our_model(codex),
        CODEX,
        ("tools.web_search", "reasoning.summary"),
    ),
    "openhands": Program(("openhands",), "bin/python", openhands("gpt-5.6"), OPENHANDS),
    "openhands-our-model": Program(("openhands",), "bin/python", openhands("openai/policy"), OPENHANDS),
    "mini-swe-agent": Program(
        ("mini-swe-agent",), "bin/mini", mini_swe_agent, MINI_SWE_AGENT, forks={"branch": 1}
    ),
    "verifiers": Program(
        ("verifiers", "verifiers-wheels"), "bin/python", verifiers, VERIFIERS, opens_session=True
    ),
}
