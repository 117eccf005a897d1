"""The same tokens give an agent the same message, streamed or not: real handlers and clients, and scripted samples."""

import contextlib
import functools
import json
import logging
import random
import threading
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import pytest
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.parser import ParserManager

from rollout.gateway import Gateway
from rollout.gateway.parsers import ParserChoice
from rollout.gateway.replies import reply_parser
from rollout.gateway.splitter import ReplyMarkers, Splitter
from tests.api_clients import AGENTS, MODES, TOOLS
from tests.scripted_client import ScriptedClient
from tests.unit.test_sessions import codec_with_ends
from tests.unit.test_templates import NAMES, ids_of, text_of

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def as_json(name, arguments, key="arguments"):
    return json.dumps({"name": name, key: arguments})


def hermes(name, arguments):
    return f"<tool_call>\n{as_json(name, arguments)}\n</tool_call>"


def qwen_xml(name, arguments):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def glm(name, arguments):
    pairs = "".join(
        f"<arg_key>{key}</arg_key><arg_value>{value}</arg_value>" for key, value in arguments.items()
    )
    return f"<tool_call>{name}{pairs}</tool_call>"


def gemma(name, arguments):
    pairs = (f'{k}:<|"|>{v}<|"|>' if isinstance(v, str) else f"{k}:{v}" for k, v in arguments.items())
    return f"<|tool_call>call:{name}{{{','.join(pairs)}}}<tool_call|>"


def mistral(name, arguments):
    return f"[TOOL_CALLS]{name}[ARGS]{json.dumps(arguments)}"


def lfm(name, arguments):
    pairs = ", ".join(f"{key}={value!r}" for key, value in arguments.items())
    return f"<|tool_call_start|>[{name}({pairs})]<|tool_call_end|>"


class Family(NamedTuple):
    call: Callable[[str, dict], str]
    damages: list[tuple[str, str]]
    """Replacements that each make a call of `GOOD` malformed."""
    thinking: str = ""
    between: str | None = "\n"
    """None if a reply has one call at most."""
    end: str | None = "</tool_call>"
    text_first: bool = True
    options: dict | None = None


GOOD = "write", {"path": "notes", "lines": 2}
ARGUMENTS = json.dumps(GOOD[1])
BAD_ARGUMENTS = [
    ('"notes"', "oops"),
    (ARGUMENTS, "[1]"),
    (ARGUMENTS, '"text"'),
    ("2}", '2, "x": NaN}'),
    ("2}", "2"),
]
BAD_ARGUMENTS += [("notes", "\\ud800"), ("2}", "[" * 300 + "]" * 300 + "}")]
BAD_JSON = [*BAD_ARGUMENTS, ('"name": "write", ', ""), ('"write"', '""'), ('"write"', "7")]
BAD_XML = [("2\n</parameter>", "2"), ("=write", "="), ("<parameter=path>", "path:"), ("<function=write>", "")]
BAD_XML += [("<parameter=path>\nnotes\n</parameter>", '{"path": "notes"}')]
BAD_GLM = [
    ("2</arg_value>", "2"),
    ("notes</arg_value>", "notes"),
    ("write", ""),
    ("<arg_key>path</arg_key>", ""),
]
FAMILIES = {
    "qwen3": Family(hermes, BAD_JSON, "<think>%s</think>"),
    "qwen2_5": Family(hermes, BAD_JSON),
    "qwen3_5_think": Family(qwen_xml, BAD_XML, "%s</think>"),
    "qwen3_coder": Family(qwen_xml, BAD_XML),
    "glm4_7": Family(glm, BAD_GLM, "%s</think>", ""),
    "llama3_1": Family(functools.partial(as_json, key="parameters"), BAD_JSON, "", "; ", None, False),
    "gemma4": Family(
        gemma,
        [('notes<|"|>', "notes"), ("write", ""), ("call:", "")],
        "<|channel>thought\n%s<channel|>",
        "",
        "<tool_call|>",
        options={"enable_thinking": True},
    ),
    "mistral_medium_3_5": Family(mistral, [*BAD_ARGUMENTS, ("write", "")], "", "", None),
    "lfm2_v2": Family(
        lfm, [("'notes'", "'notes"), ("path=", ""), ("write", "")], "", None, "<|tool_call_end|>"
    ),
}
QUICK = ("qwen3", "qwen3_5_think", "glm4_7", "llama3_1")
TEXTS = ["Let me see.", "\n\nSo: a < b, [c] and {d}.\n", "Café \U0001f600 <tool", "x"]
VALUES = [
    "notes",
    'say "hi"\\n',
    "café \U0001f600",
    "a\n\tb <i>c</i> <function f at 0x1>",
    "C:\\new\\name",
    "True",
    "f() { x }]",
]


class Rig:
    def __init__(self, client, gateway, family):
        self.client, self.gateway, self.family = client, gateway, family
        self.agents = [kind(gateway.model) for kind in AGENTS]

    def play(self, reply, rng, limit=2000, stop=None, **more):
        """The message that every API gives in every mode, and the causes that were counted for it."""
        turns, counts = [], []
        for agent in self.agents:
            for mode in MODES:
                self.client.reply, self.client.sizes = reply, rng.choices([1, 1, 2, 3, 7, 40, 999], k=3)
                with self.gateway.session() as session:
                    agent.join(session)
                    before = Counter(self.gateway.stats()["bad_calls"])
                    turns.append(agent.turn(mode, limit, stop, **more))
                    counts.append(dict(Counter(self.gateway.stats()["bad_calls"]) - before))
                    self.client.reply = "Bye."
                    agent.turn("whole", 1)
                where = type(agent).__name__, mode, reply, limit, stop
                assert turns[-1] == turns[-1 - MODES.index(mode)], where
                assert (turns[-1][:3], counts[-1]) == (turns[0][:3], counts[0]), where
                assert (session.forks, session.error, len(session.trajectories())) == ({}, None, 1), where
        return turns[0], counts[0]

    def thought(self, text="Hmm."):
        return self.family.thinking and self.family.thinking % text


@contextlib.contextmanager
def rig_of(name, **settings):
    client, family = ScriptedClient(name), FAMILIES[name]
    with Gateway(client, history="sampled", chat_template_kwargs=family.options, **settings) as gateway:
        yield Rig(client, gateway, family)


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in FAMILIES],
)
def rig(request):
    with rig_of(request.param) as rig:
        yield rig


@pytest.fixture(autouse=True)
def no_error_is_logged():
    records, handler = [], logging.Handler(logging.ERROR)
    handler.emit = records.append
    loggers = logging.getLogger(), logging.getLogger("vllm")
    for logger in loggers:
        logger.addHandler(handler)
    yield
    for logger in loggers:
        logger.removeHandler(handler)
    assert not records


def written(rig, rng):
    """A good reply, with its reasoning, its text and its calls."""
    family, reasoning = rig.family, rng.choice(TEXTS) if rig.family.thinking else ""
    calls = [
        (rng.choice(["write", "read"]), rng.choice([{}, *[{"path": rng.choice(VALUES), "lines": 2}] * 4]))
        for _ in range(rng.choice([0, 1, 1, 1 if family.between is None else 3]))
    ]
    text = rng.choice(["", *TEXTS]) if family.text_first or not calls else ""
    reply = rig.thought(reasoning) + text + (family.between or "").join(family.call(*each) for each in calls)
    return reply, (reasoning, text, calls)


def check_any_reply(rig, seed):
    rng = random.Random(seed)
    reply, parts = written(rig, rng)
    kind, at = ("good", "cut", "stopped", "damaged")[seed % 4], rng.randint(0, len(reply))
    if kind == "good":
        turn, counts = rig.play(reply, rng)
        assert (turn[:3], counts) == (parts, {})
    elif kind == "damaged":
        other = rng.choice(["", "", "}", '"', "</think>", "<bos>", reply[rng.randint(0, len(reply)) :][:20]])
        assert sum(rig.play(reply[:at] + other + reply[at + rng.randint(0, 12) :], rng)[1].values()) <= 1
    else:
        limit = rng.randint(1, len(ids_of(rig.client.codec, reply)) + 1)
        end = {"limit": limit} if kind == "cut" else {"stop": [reply[at : at + rng.randint(1, 6)] or "never"]}
        turn, counts = rig.play(reply, rng, **end)
        assert turn.calls == parts[2][: len(turn.calls)], (reply, end)
        assert counts in ({}, {"cut_off": 1}), (reply, end)


@pytest.mark.parametrize("seed", range(8))
def test_any_reply_is_the_same_in_every_mode_and_forks_nothing(rig, seed):
    check_any_reply(rig, seed)


@pytest.mark.slow
def test_many_more_replies(rig):
    for seed in range(8, 68):
        check_any_reply(rig, seed)


def test_a_malformed_call_makes_all_the_calls_text(rig):
    family, rng, agent = rig.family, random.Random(0), rig.agents[0]
    good = family.call(*GOOD)
    for number, damage in enumerate(family.damages):
        bad = good.replace(*damage)
        for calls in [bad] if family.between is None else [bad, good + family.between + bad]:
            rig.client.reply = rig.thought() + calls
            with rig.gateway.session() as session:
                agent.join(session)
                assert agent.turn("whole", 2000)[1:3] == (calls, [])
        if number < 2:
            assert rig.play(rig.client.reply, rng)[1] in ({"malformed": 1}, {"bad_arguments": 1})


def test_a_call_that_is_cut_at_any_token_is_text(rig):
    agent, call = rig.agents[0], rig.family.call(*GOOD)
    rig.client.reply = rig.thought() + call
    first, last = (len(ids_of(rig.client.codec, text)) for text in (rig.thought(), rig.client.reply))
    for limit in range(first + 1, last + 1):
        with rig.gateway.session() as session:
            agent.join(session)
            turn = agent.turn("whole", limit)
        assert turn.calls == [GOOD] if limit == last else (turn.text and call.startswith(turn.text))
        assert bool(turn.calls) == (limit == last)
    assert rig.play(rig.client.reply, random.Random(0), last - 3)[1] == {"cut_off": 1}


def test_empty_replies_unknown_tools_and_what_follows_a_call(rig):
    family, rng = rig.family, random.Random(0)
    assert rig.play("", rng)[0][:3] == ("", "", [])
    turn, counts = rig.play(rig.thought() + (unknown := family.call("erase", {"path": "notes"})), rng)
    if family.call is glm:  # its parser reads only the names of tools
        assert (turn[1:3], counts) == ((unknown, []), {"malformed": 1})
    else:
        assert (turn.calls, counts) == ([("erase", {"path": "notes"})], {"unknown_tool": 1})
    if family.end:
        reply = rig.thought() + family.call(*GOOD) + "Then more."
        assert rig.play(reply, rng)[0][1:3] == ("Then more.", [GOOD])
        assert rig.play(reply, rng, stop=[family.end])[0][1:3] == ("", [GOOD])
        if family.between is not None:
            assert rig.play(reply + family.call(*GOOD), rng)[0][1:3] == ("Then more.", [GOOD] * 2)


def test_text_goes_out_before_the_reply_ends(rig):
    seen, agent = threading.Event(), rig.agents[0]
    waits, text = [], ""
    rig.client.reply, rig.client.sizes = rig.thought() + "Some words.", [1]
    tools = [{"type": "function", "function": {"name": "write"}}]
    with rig.gateway.session() as session, pytest.MonkeyPatch.context() as patch:
        patch.setattr(rig.client, "before_end", lambda: waits.append(seen.wait(20)))
        agent.join(session)
        create = agent.client.chat.completions.create
        for chunk in create(model=agent.model, messages=agent.history, tools=tools, stream=True):
            text += chunk.choices[0].delta.content or ""
            if text == "Some words.":
                seen.set()
    assert waits == [True]


def test_each_choice_is_counted_and_a_retry_that_gets_the_same_samples_is_not(rig):
    agent, before = rig.agents[0], sum(rig.gateway.stats()["bad_calls"].values())
    rig.client.reply = rig.thought() + rig.family.call(*GOOD).replace(*rig.family.damages[0])
    tools = [{"type": "function", "function": each} for each in TOOLS]
    with rig.gateway.session() as session:
        agent.join(session)
        request = {"model": agent.model, "messages": agent.history, "tools": tools, "n": 2}
        for retries in "01":
            agent.client.chat.completions.create(
                **request, extra_headers={"x-stainless-retry-count": retries}
            )
    assert session.forks == {"choices": 1}
    assert sum(rig.gateway.stats()["bad_calls"].values()) - before == 2


def test_a_forced_call_and_a_forbidden_one(rig):
    agent = rig.agents[0]
    call = (
        json.dumps([{"name": GOOD[0], "parameters": GOOD[1]}])
        if rig.family.call is lfm
        else rig.family.call(*GOOD)
    )
    rig.client.reply = rig.thought() + call
    forced = [("required", [GOOD])] if rig.gateway._handlers.abilities.forces_tools else []
    for choice, calls in [*forced, ("none", [])]:
        turns = []
        for mode in MODES:
            with rig.gateway.session() as session:
                agent.join(session)
                turns.append(agent.turn(mode, 2000, tool_choice=choice))
        assert turns == turns[:1] * 3 and turns[0].calls == calls


@pytest.mark.slow
@pytest.mark.parametrize(
    ("parsers", "reply"),
    [
        ({"tool_parser": "pythonic"}, "[write(path='notes', lines=2)]"),
        (
            {"reasoning_parser": "granite"},
            f"Here is my thought process: Hmm. Here is my response: {hermes(*GOOD)}",
        ),
    ],
)
def test_a_format_with_no_markers_is_parsed_at_its_end(parsers, reply):
    with rig_of("qwen2_5", **parsers) as rig:
        assert rig.play(reply, random.Random(0))[0].calls == [GOOD]
        assert rig.play(reply, random.Random(0), len(ids_of(rig.client.codec, reply)) - 5)[0].calls == []


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in NAMES if "training" not in name])
def test_a_call_that_any_template_writes_is_read_as_vllm_reads_it_and_never_in_part(name):
    codec = codec_with_ends(name)
    choice, tokenizer = ParserChoice(codec, codec.tokenizer, codec.template.sources({}), {}), codec.tokenizer
    if (tool_parser := choice.tool_parser()) is None:
        return
    theirs, bad_calls = ParserManager.get_parser(tool_parser, None, True), []
    ours = reply_parser(
        theirs, tokenizer, choice.example_call(tool_parser), [257], lambda cause, _: bad_calls.append(cause)
    )
    tools = [{"type": "function", "function": each} for each in TOOLS]
    request = ChatCompletionRequest(messages=[], tools=tools)

    def calls_in(kind, ids, end):
        _, text, calls = kind(tokenizer, request.tools).parse(text_of(codec, ids), request, True, ids + end)
        assert not (end and calls and "call" in (text or ""))
        return [(call.name, call.arguments) for call in calls or ()]

    for value in VALUES:
        function = {
            "name": "write",
            "arguments": {"path": value, "lines": 2, "more": [{"is": True}, None, 1.5]},
        }
        said = {"content": "", "tool_calls": [{"id": "abcdefghi", "type": "function", "function": function}]}
        ids = ids_of(codec, choice._exchange(said, {"tools": tools})[1])
        assert (calls := calls_in(ours, ids, [257])) == calls_in(theirs, ids, [257])
        assert not (calls and bad_calls)
        for limit in range(1, len(ids)) if "}" in value else ():
            assert calls_in(ours, ids[:limit], []) in ([], calls)
        bad_calls.clear()


@pytest.mark.parametrize("seed", range(20))
def test_the_parts_of_a_text_do_not_depend_on_its_pieces(seed):
    rng, words = (
        random.Random(seed),
        ["<t>", "<t>x\n", "</t>", "<c>", "<<c>>", "<s>", "<", "c>", "{", " ", "\n", "x"],
    )
    for _ in range(200):
        starts, bare = ("<c>", "<<c>>"), rng.choice([(), ("{",), ("",)])
        markers = ReplyMarkers(
            rng.random() < 0.5, ("<t>", "<t>x\n"), "</t>", starts[:1], starts, bare, frozenset(["<s>"])
        )
        text = "".join(rng.choices(words, k=rng.randint(0, 10)))
        whole, split = Splitter(markers), Splitter(markers)
        cuts = sorted(rng.choices(range(len(text) + 1), k=rng.randint(1, 20)))
        pieces = [split.feed(text[a:b], b is None) for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        assert tuple(map("".join, zip(*pieces, strict=True))) == whole.feed(text, True), text
        assert split.calls() == whole.calls(), text
