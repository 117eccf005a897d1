"""Stop strings, and requests on the engine's side."""

import asyncio

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollout import Sampling
from rollout.engine.gate import OutputGate
from rollout.engine.requests import RequestManager
from rollout.engine.sessions import ClientSession, StopScanner
from rollout.protocol.columns import TokenColumns
from rollout.protocol.messages import Digests, EngineRequest
from tests import tiny

TOKENIZER = tiny.make_tokenizer().backend_tokenizer


def encode(text):
    return TOKENIZER.encode(text, add_special_tokens=False).ids


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    st.text("the é日\n", max_size=24),
    st.lists(st.text("the é日\n", min_size=1, max_size=3), min_size=1),
    st.data(),
)
def test_a_stop_is_found_at_the_first_token_that_completes_it_however_the_tokens_come(text, stops, data):
    tokens = encode(text)
    ends = (n for n in range(1, len(tokens) + 1) if any(s in TOKENIZER.decode(tokens[:n]) for s in stops))
    cut, scanner = data.draw(st.integers(0, len(tokens))), StopScanner(TOKENIZER, stops)
    found = scanner.scan(tokens[:cut])
    if found is None and (later := scanner.scan(tokens[cut:])) is not None:
        found = cut + later
    assert found == next(ends, None)


def test_a_stop_string_can_name_a_special_token():
    assert StopScanner(TOKENIZER, ["<turn>"]).scan([*encode("ab"), tiny.TURN, 9]) == 3


def columns(tokens, version=0):
    return TokenColumns(tokens, [-1.0] * len(tokens), [version] * len(tokens), [-1.0] * len(tokens))


def deliver(manager, request, tokens, note):
    """Each token's seal is its id."""
    manager.deliver(request, tokens, note, list(tokens.token_ids))


class Core:
    dead = False

    def __init__(self):
        self.added, self.finished = [], []

    async def prepare(self, request):
        return request

    async def add(self, prepared, request_id, seed):
        if seed < 0:
            raise OverflowError("cannot be encoded")
        self.added.append(request_id)

    async def finish(self, request_ids):
        self.finished += request_ids


def on_an_engine(script):
    async def main():
        core = Core()
        manager = RequestManager(core, TOKENIZER, capacity=2)
        session = manager.sessions["s"] = ClientSession("s")
        task = asyncio.create_task(manager.run())

        async def turn():
            for _ in range(10):
                await asyncio.sleep(0)

        await script(manager, session, core, turn)
        task.cancel()
        return await session.take(0)

    return asyncio.run(main())


def test_a_frame_is_cut_at_the_stop_and_what_follows_is_dropped():
    async def script(manager, session, core, turn):
        manager.accept(session, EngineRequest([5], Sampling(stop="xy"), 9, {0: 0}), 0)
        await turn()
        deliver(manager, "s-0", columns(encode("1xy2"), 0), None)
        deliver(manager, "s-0", columns(encode("3"), 0), None)
        await turn()
        assert core.finished == ["s-0"]
        deliver(manager, "s-0", columns([], 0), {"finish": "aborted", "receipt": "r"})

    first, last = on_an_engine(script)
    assert first.columns == columns(encode("1xy")) and first.token_hash == last.token_hash == sum(
        encode("1xy")
    )
    assert (len(last.columns), last.note) == (
        0,
        {"finish": "stop", "receipt": "r", "cut": True, "stop_string": "xy"},
    )


def test_tokens_without_a_note_join_one_segment_and_keep_their_versions():
    async def script(manager, session, core, turn):
        manager.accept(session, EngineRequest([5], Sampling(), 9, {0: 0}), 0)
        await turn()
        for token, version in enumerate([0, 0, 1, 1]):
            deliver(manager, "s-0", columns([token], version), None)

    (segment,) = on_an_engine(script)
    assert (segment.columns.token_ids, segment.columns.versions) == ([0, 1, 2, 3], [0, 0, 1, 1])


def test_a_batch_comes_early_once_the_client_has_places_to_fill():
    async def script(manager, session, core, turn):
        manager.accept(session, EngineRequest([5], Sampling(), 9, {0: 0, 1: 0, 2: 0}), 0)
        await turn()
        deliver(manager, "s-0", columns([1], 0), None)
        await session.take(0)
        poll = asyncio.create_task(session.take(3600, low=2))
        for request, early in (("s-0", False), ("s-1", True)):
            await turn()
            deliver(manager, request, columns([2], 0), {"finish": "stop"})
            await turn()
            assert poll.done() == early
        assert [segment.sample_id for segment in poll.result()] == [0, 1]
        deliver(manager, "s-2", columns([2], 0), None)

    assert len(on_an_engine(script)) == 1


def test_requests_are_handed_back_when_the_engine_is_behind_or_full():
    async def script(manager, session, core, turn):
        manager.accept(session, EngineRequest([5], Sampling(), 9, {0: 0}, min_version=1), 0)
        manager.accept(session, EngineRequest([5], Sampling(), 9, {1: 0, 2: 0}), 0)
        manager.accept(session, EngineRequest([5], Sampling(), 9, {3: 0}), 0)
        manager.end([session.samples[2]], "aborted")
        await turn()
        assert (core.added, core.finished) == (["s-1"], [])

    assert [(s.sample_id, s.note["finish"]) for s in on_an_engine(script)] == [
        (0, "moved"),
        (3, "moved"),
        (2, "aborted"),
    ]


def test_a_request_that_the_core_cannot_take_fails_alone():
    async def script(manager, session, core, turn):
        manager.accept(session, EngineRequest([5], Sampling(), 9, {0: -1}), 0)
        manager.accept(session, EngineRequest([5], Sampling(), 9, {1: 0}), 0)
        await turn()
        assert core.added == ["s-1"]

    assert [s.note for s in on_an_engine(script)] == [
        {"finish": "error", "error": "OverflowError: cannot be encoded"}
    ]


def test_the_gate_holds_tokens_until_their_version_has_a_digest():
    async def script(manager, session, core, turn):
        gate = OutputGate(manager)
        manager.accept(session, EngineRequest([5], Sampling(), 9, {0: 0}), 0)
        await turn()
        for version in (0, 1):
            gate.close()
            for token in (7, 8):
                deliver(gate, "s-0", columns([token], version), None)
            assert manager.tokens == 2 * version
            gate.open(version, Digests(f"digest {version}", "with towers"))

    assert [(s.columns, s.note, s.token_hash) for s in on_an_engine(script)] == [
        (columns([7, 8], 0), {"digest": (0, "digest 0")}, 15),
        (columns([7, 8], 1), {"digest": (1, "digest 1")}, 30),
    ]


@pytest.mark.parametrize("verdict", ["discard", "close"])
def test_held_tokens_that_are_never_cleared_go_nowhere_and_their_samples_go_back(verdict):
    async def script(manager, session, core, turn):
        gate = OutputGate(manager)
        manager.accept(session, EngineRequest([5], Sampling(), 9, {0: 0}), 0)
        await turn()
        gate.close()
        deliver(gate, "s-0", columns([7], 1), None)
        getattr(gate, verdict)()
        deliver(gate, "s-0", columns([8], 1), None)  # it was on its way from the core
        gate.open(1, Digests("digest", "with towers"))
        await turn()
        assert core.finished == ["s-0"]

    assert [(len(s.columns), s.note) for s in on_an_engine(script)] == [(0, {"finish": "moved"})]
