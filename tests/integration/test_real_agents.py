"""Real coding agents, each in an environment that has none of our code, on scripted replies from a real engine."""

import contextlib
import os
import pydoc_data.topics
import queue
import signal
import subprocess
import threading
import time

import pytest

from rollout.gateway import Gateway, engine
from tests import tiny
from tests.agents import make_agent_tokenizer, scripted
from tests.foreign.programs import INSTALLED, MODELS, NOTE, PROGRAMS, TIMEOUT_S
from tests.rig import Rig, fresh_model
from tests.waiting import until

pytestmark = pytest.mark.slow
CONTEXT = 32768


@pytest.fixture(scope="module")
def long_rig(ray_cluster, tmp_path_factory):
    """The agents' prompts have up to 80 kB, so this tokenizer has learnt some English."""
    if not any(program.path.exists() for program in PROGRAMS.values()):
        pytest.skip("`make test-all` installs the agents")
    tokenizer = make_agent_tokenizer(pydoc_data.topics.topics.values())
    shape = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    shape |= {"max_position_embeddings": CONTEXT, "num_attention_heads": 1, "num_key_value_heads": 1}
    tiny.make_model(**shape).save_pretrained(folder := tmp_path_factory.mktemp("long"))
    tokenizer.save_pretrained(folder)
    with Rig(str(folder), name="real-agents", engines=1, colocate=True, max_model_len=CONTEXT) as rig:
        rig.tokenizer, rig.shape = tokenizer, shape
        yield rig


@pytest.fixture
def rig(long_rig):
    yield from long_rig.for_one_test()


class Script:
    """Holds each request until the test gives its reply, which the engine is then made to sample."""

    def __init__(self, rig):
        self._rig, self._replies = rig, queue.Queue()
        self._history = self._reply = None
        self.asked = threading.Event()

    def to_sampling(self, params, body, *rest):
        if (history := body.get("messages") or body["input"]) != self._history:  # or else it is a retry
            self.asked.set()
            self._history, self._reply = history, self._replies.get(timeout=60)
        return scripted(self._rig.tokenizer, self._reply, params, body, *rest)

    def begin(self, reply):
        """Leaves the service paused, with the reply's sample at no tokens."""
        self._rig.client.pause()
        self.asked.clear()
        self._replies.put(reply)
        until(lambda: self._rig.active() == 1)

    def sample_a_little(self):
        (connection,) = self._rig.client._loop._dispatcher.connections.values()
        (sample,) = connection.samples.values()
        while len(sample.columns) < 2:
            self._rig.step()


def sleep(rig):
    rig.client.sleep()
    time.sleep(1.5 * TIMEOUT_S)
    rig.client.wake()


def kill_engine(rig):
    (victim,) = rig.client.status().engines
    os.kill(victim.pid, signal.SIGKILL)
    until(lambda: victim.id not in rig.client._loop._dispatcher.connections)
    rig.wait_until_serving()


@contextlib.contextmanager
def started(program, gateway, folder):
    """Its process, in `folder / "work"`, with nothing of this one's environment."""
    key = gateway.api_key if program.opens_session else gateway.session().api_key
    arguments, env = program.start(gateway.url, key)
    (home := folder / "home").mkdir()
    (work := folder / "work").mkdir()
    (work / "note.txt").write_text(NOTE)
    env |= {"HOME": str(home), "PATH": program.search_path}
    process = subprocess.Popen(
        [program.path, *arguments], cwd=work, env=env, stdin=subprocess.DEVNULL, start_new_session=True
    )
    try:
        yield process
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


@pytest.mark.parametrize("name", PROGRAMS)
def test_an_agent_carries_on_through_a_sync_long_sleeps_and_an_engines_death(
    rig, name, tmp_path, monkeypatch
):
    program, script = PROGRAMS[name], Script(rig)
    for folder in program.needs:
        if not (INSTALLED / folder).exists():
            pytest.skip(f"`make .venv/{folder}` installs it")
    replies = [each.replace("WORK", str(tmp_path / "work")) for each in program.replies]
    monkeypatch.setattr(engine, "to_sampling", script.to_sampling)
    monkeypatch.setattr("rollout.gateway.reply._SPACE_GAP_S", TIMEOUT_S / 4)  # shortened with the timeouts
    with (
        Gateway(rig.client, aliases=MODELS, history="sampled") as gateway,
        started(program, gateway, tmp_path) as process,
    ):
        for turn, reply in enumerate(replies):
            until(lambda: script.asked.is_set() or process.poll() is not None, timeout=200)
            assert process.poll() is None
            script.begin(reply)
            if turn == 0:
                script.sample_a_little()
                rig.sync(fresh_model(**rig.shape))
            elif turn == 1:  # before the reply's first token, and then inside it
                sleep(rig)
                script.sample_a_little()
                sleep(rig)
            elif turn == 2:
                script.sample_a_little()
                kill_engine(rig)
            rig.client.resume()
        assert process.wait(120) == 0
        (session,) = gateway._registry.sessions()
        stats = gateway.stats()
    wholes = session.trajectories()
    assert (session.error, session.forks) == (None, program.forks)
    assert [whole.discarded for whole in wholes] == [True] * len(program.forks) + [False]
    assert set(stats["ignored"]) == set(program.hints)
    trained = [
        rig.tokenizer.decode(whole.token_ids[start:end]).removesuffix("<|im_end|>")
        for whole in wholes
        for start, end, _ in whole.turns
        if whole.loss_mask[start]
    ]
    assert sorted(trained) == sorted(replies)
    assert NOTE in rig.tokenizer.decode(wholes[-1].prompt_ids + wholes[-1].token_ids)
    assert any(len(set(whole.versions[: whole.turns[0].end])) == 2 for whole in wholes)
    assert "failover" in [resume.cause for whole in wholes for resume in whole.resumes]
    rig.assert_sound(wholes)
