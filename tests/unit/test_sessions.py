"""A session's tree, with scripted replies: which requests go on from sampled ids, and which fork."""

import json
import random
import warnings

import pytest

from rollout import InputError, Sampling, Trajectory
from rollout.client.tree import Node, Tree
from rollout.gateway.chats import ChatIndex
from rollout.gateway.parsers import ParserChoice
from rollout.gateway.prompts import Prompts
from rollout.prompts import excerpt
from rollout.prompts.chat import as_messages
from rollout.prompts.history import HistoryRule
from rollout.prompts.turns import continuation
from tests.unit.test_templates import NAMES, TOOLS, USER, calls, codec_of, ids_of, results, text_of

ENDS = ("<|im_end|>", "<|eot_id|>", "<turn|>", "<|tool_response>", "</s>", "<|end|>")


def codec_with_ends(name):
    codec = codec_of(name)
    codec.model.eos_token_ids = (
        257,
        *(i for end in ENDS if (i := codec.backend.token_to_id(end)) is not None),
    )
    return codec


def turn_of(ids, reason="stop", version=0):
    return Trajectory(
        [], ids, [-1.0] * len(ids), [version] * len(ids), "", reason, untruncated_logprobs=[-1.0] * len(ids)
    )


class Script:
    def __init__(self, name="qwen3", history="sampled"):
        self.codec = codec_with_ends(name)
        self.prompts, self.tree = Prompts(self.codec, history), Tree()

    def ask(self, messages, text="Hi<|im_end|>", said=None, reason="stop", **options):
        """Returns the placement of a request, to which the model replied with `text`."""
        placement = self.prompts.place_chat(as_messages(messages), {"add_generation_prompt": True} | options)
        node = self.tree.add(
            placement.parent,
            placement.observed,
            turn_of(ids_of(self.codec, text), reason),
            None,
            placement.why,
        )
        self.prompts.sampled(placement, node)
        self.prompts.said(placement, node, [said or assistant(text.removesuffix("<|im_end|>"))])
        self.last = node
        return placement


def assistant(content, reasoning=None, **fields):
    thought = dict.fromkeys(["reasoning", "reasoning_content"], reasoning) if reasoning else {}
    return {"role": "assistant", "content": content, **thought, **fields}


def call(name="weather", number=0, **arguments):
    return {"id": f"call{number:05}", "type": "function", "function": {"name": name, "arguments": arguments}}


CALLED = '{"name":"weather","arguments":{"city":"Oslo","days":2.0}}'
SAMPLED = f"<think>\nHmm.\n</think>\n\nSo.\n<tool_call>\n{CALLED}\n</tool_call>"
SAID = assistant("\n\nSo.\n", "\nHmm.\n", tool_calls=[call(city="Oslo", days=2.0)])
TIDIED = call(city="OSLO", days=2, units="metric")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("history", ["sampled", "template", None])
@pytest.mark.parametrize(
    "back",
    [
        [SAID],
        [assistant("So.", tool_calls=[call(days=2, city="Oslo")])],
        [assistant("", tool_calls=SAID["tool_calls"])],
        [assistant("", "Hmm."), assistant("So."), assistant("", tool_calls=SAID["tool_calls"])],
        [assistant(SAMPLED)],
        [assistant("So.", tool_calls=[TIDIED])],
        [assistant("", "Hmm."), assistant("", tool_calls=[TIDIED])],
    ],
    ids=["whole", "no reasoning", "calls alone", "in parts", "raw", "tidied", "tidied in parts"],
)
def test_a_reply_that_comes_back_in_another_form_keeps_its_ids(back, history):
    script = Script(history=history)
    first = script.ask(USER, f"{SAMPLED}<|im_end|>", SAID, tools=TOOLS)
    second = script.ask([*USER, *back, *results(1)], tools=TOOLS)
    result = "<tool_response>\nResult 0\n</tool_response>"
    after = f"<|im_end|>\n<|im_start|>user\n{result}<|im_end|>\n<|im_start|>assistant\n"
    assert second.ids == first.ids + ids_of(script.codec, SAMPLED + after)
    assert not script.tree.forks


@pytest.mark.parametrize(
    ("back", "options", "why"),
    [
        (assistant("So.", tool_calls=[call(number=7, city="Rome", days=2)]), {"tools": TOOLS}, "edited"),
        (assistant("So.", tool_calls=[call("clock", city="Oslo", days=2)]), {"tools": TOOLS}, "edited"),
        (assistant("So.", tool_calls=[TIDIED, call(number=1)]), {"tools": TOOLS}, "edited"),
        (assistant("Not so.", tool_calls=[TIDIED]), {"tools": TOOLS}, "edited"),
        (assistant("So.", "Other.", tool_calls=SAID["tool_calls"]), {"tools": TOOLS}, "edited"),
        (SAID, {"tools": TOOLS[:1]}, "tools"),
    ],
)
def test_the_model_sees_what_the_agent_changed(back, options, why):
    script = Script()
    script.ask(USER, f"{SAMPLED}<|im_end|>", SAID, tools=TOOLS)
    placement = script.ask(chat := [*USER, back, *results(1)], **options)
    assert text_of(script.codec, placement.ids) == script.codec.template.render(chat, options)
    assert script.tree.forks == {why: 1}


def test_equal_replies_are_told_apart_by_their_call_ids_or_reasoning():
    script, nodes = Script(), []
    for number in range(3):
        said = assistant("", f"Idea {number}", tool_calls=[call(number=number)])
        script.ask(USER, f"<think>Idea {number}</think>...<|im_end|>", said, tools=TOOLS)
        nodes.append(script.last)
    by_id, by_thought = (
        assistant("", tool_calls=[call(number=1)]),
        assistant("", "Idea 0", tool_calls=[call(number=9)]),
    )
    assert [script.ask([*USER, back, *USER], tools=TOOLS).parent for back in (by_id, by_thought)] == nodes[
        1::-1
    ]


def test_ids_tell_which_reply_was_tidied_unless_several_have_them():
    for numbers, parent in (((0, 1), 0), ((0, 0), None)):
        script, nodes = Script(), []
        for number, city in zip(numbers, ("Oslo ", "Rome"), strict=True):
            script.ask(USER, f"{city}<|im_end|>", assistant("", tool_calls=[call(number=number, city=city)]))
            nodes.append(script.last)
        placement = script.ask([*USER, assistant("", tool_calls=[call(city="Oslo")]), *results(1)])
        assert placement.known is (None if parent is None else nodes[parent])
        assert placement.why == ("edited" if parent is None else "branch")


def test_a_reply_that_was_tidied_into_anothers_arguments_is_known_by_its_ids():
    script, nodes = Script(), []
    for number, city in enumerate(("Oslo ", "Oslo")):
        script.ask(USER, f"{city}<|im_end|>", assistant("", tool_calls=[call(number=number, city=city)]))
        nodes.append(script.last)
    assert script.ask([*USER, assistant("", tool_calls=[call(city="Oslo")]), *results(1)]).parent is nodes[0]


def test_ids_do_not_hide_a_dropped_call_or_a_changed_history():
    other = [{"role": "user", "content": "Another question"}]
    for before, back, why in ((USER, [TIDIED], "edited"), (other, [TIDIED, call(number=1)], "rewritten")):
        script = Script()
        script.ask(USER, "...<|im_end|>", assistant("", tool_calls=[call(city="Oslo"), call(number=1)]))
        placement = script.ask(chat := [*before, assistant("", tool_calls=back), *results(1)])
        assert text_of(script.codec, placement.ids) == script.codec.template.render(chat, {})
        assert script.tree.forks == {why: 1}


def test_without_a_choice_a_rewriting_template_warns_once_and_another_never():
    for name, count in (("qwen3", 1), ("qwen2_5", 0)):
        script, chat = Script(name, None), list(USER)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(4):
                script.ask(chat, "<think>\nHmm.\n</think>\n\nSo.<|im_end|>")
                chat += [assistant("<think>\nHmm.\n</think>\n\nSo."), *USER]
        assert (len(caught), script.tree.forks) == (count, {})


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_coder", "llama3_1", "gemma4", "smollm2"])
def test_a_session_has_the_templates_text_also_after_a_reply_that_it_did_not_sample(name):
    script = Script(name)
    options = {"tools": TOOLS} if name != "smollm2" else {}
    used = [assistant("", tool_calls=calls(1)), *results(1)] if options else []
    chat = [*USER, assistant("One"), *USER, *used, assistant("Two"), *USER]
    whole = script.codec.template.render(chat, options)
    end = next(end for end in ENDS if whole.partition("One")[2].startswith(end))
    first = script.ask(USER, f"One{end}", assistant("One"), **options)
    second = script.ask(chat, **options)
    assert text_of(script.codec, second.ids[len(first.ids) :]) == whole[whole.index("One") :]
    assert not script.tree.forks


def test_a_stop_string_that_the_agent_puts_back_is_no_rewrite():
    script = Script("qwen2_5", "template")
    placement = script.prompts.place_chat(USER, {})
    turn = turn_of(ids_of(script.codec, "<search>q</search>"))
    turn.stop_string = "</search>"
    script.prompts.said(placement, node := placement.parent.child([], turn, None), [assistant("<search>q")])
    assert script.prompts.place_chat([*USER, assistant("<search>q</search>"), *USER], {}).parent is node


@pytest.mark.parametrize("history", ["sampled", "template"])
@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("qwen3", "<think>\nSo", assistant("", "So")),
        ("qwen3", "<think>\nSo", assistant("<think>\nSo")),
        ("qwen3_5_think", "So", assistant("", "So")),
        ("qwen3_5_think", "So", assistant("So")),
        ("qwen2_5", '<tool_call>\n{"name', assistant('<tool_call>\n{"name')),
    ],
)
def test_no_later_prompt_has_a_turn_left_open(name, text, said, history):
    script, chat = Script(name, history), list(USER)
    for _ in range(3):
        prompt = text_of(script.codec, script.ask(chat, text, said, "length").ids)
        past = prompt.rpartition("<|im_start|>")[0]
        assert all(past.count(f"<{tag}>") == past.count(f"</{tag}>") for tag in ("think", "tool_call"))
        chat += [said, *USER]
    assert not script.tree.forks or (history, "think" in name or name == "qwen3") == ("template", True)


def test_a_reply_that_is_continued_is_closed_only_once_it_is_answered():
    script = Script()
    first = script.ask(USER, "<think>\nSo", reason="length")
    chat, options = [*USER, assistant("<think>\nSo")], {"continue_final_message": True}
    second = script.ask(chat, " far", reason="length", **options)
    assert text_of(script.codec, second.ids[len(first.ids) :]) == "<think>\nSo"
    third = script.ask([*USER, assistant("<think>\nSo far"), *USER])
    assert text_of(script.codec, third.ids[len(second.ids) :]).startswith(" far</think><|im_end|>")


@pytest.mark.parametrize("count", [1, 2])
def test_a_tool_loop_goes_on_after_replies_that_the_template_could_not_render(count):
    script, chat = Script("llama3_1"), list(USER)
    for _ in range(3):
        said = assistant("Let me see.", tool_calls=calls(count))
        script.ask(chat, 'Let me see.{"name": "weather"}<|eot_id|>', said, tools=TOOLS)
        chat += [said, *results(count)]
    assert not script.tree.forks


def test_a_system_message_that_the_template_moves_to_the_top_reaches_the_model():
    script = Script("deepseek_r1_distill")
    script.ask(USER)
    late = [{"role": "system", "content": "Reminder"}, *USER]
    assert "Reminder" in text_of(script.codec, script.ask([*USER, assistant("Hi"), *late]).ids)
    assert script.tree.forks == {"template": 1}
    with pytest.raises(InputError, match="moves a system message"):
        continuation(script.codec, USER, [5], late, {})


def test_a_completion_goes_on_only_from_all_that_was_sampled():
    script = Script()
    prompts, reply = script.prompts, ids_of(script.codec, "é Seen:")
    first = prompts.place_completion("Go", True)
    prompts.sampled(first, node := first.parent.child([], turn_of(reply), None))
    for prompt in ("Goé Seen: 3", [*first.ids, *reply, *ids_of(script.codec, " 3")]):
        placement = prompts.place_completion(prompt, True)
        assert (placement.parent, text_of(script.codec, placement.ids)) == (node, "<bos>Goé Seen: 3")
    assert prompts.place_completion("Goé 3", True).parent.turn is None


@pytest.mark.parametrize("seed", range(40))
def test_each_token_of_any_tree_is_sampled_in_one_trajectory_after_its_own_context(seed):
    rng, tree, nodes, contexts, failures = random.Random(seed), Tree(), [], {}, set()
    for number in range(rng.randint(1, 30)):
        parent = (
            rng.choice(nodes[-3:]) if nodes and rng.random() < 0.85 else Node.root([1] * rng.randint(1, 3))
        )
        observed, ids = [2] * rng.randint(0, 2), [100 + 10 * number + i for i in range(rng.randint(1, 3))]
        reason = rng.choice(["stop"] * 6 + ["length", "aborted", "error"])
        contexts |= {token: [*parent.ids(), *observed, *ids[:at]] for at, token in enumerate(ids)}
        node = tree.add(parent, observed, turn_of(ids, reason, number), None, "branch")
        (nodes.append if reason in ("stop", "length") else lambda _: failures.update(ids))(node)  # noqa: B023
    wholes, seen = tree.trajectories(Trajectory([], [], [], [], sampling=Sampling())), {}
    assert len(wholes) == 1 + sum(tree.forks.values())
    for whole in wholes:
        for at, token in enumerate(whole.token_ids):
            if whole.loss_mask[at]:
                assert token not in seen and (token in failures) == (
                    whole.finish_reason in ("aborted", "error")
                )
                seen[token] = whole.prompt_ids + whole.token_ids[:at]
    assert seen == contexts


@pytest.mark.parametrize(
    ("name", "parsers"),
    {
        "qwen2_5": ("hermes", None),
        "qwen3": ("hermes", "qwen3"),
        "qwen3_instruct_2507_v2": ("hermes", None),
        "qwen3_5_think": ("qwen3_coder", "qwen3"),
        "qwen3_5_nothink": ("qwen3_coder", "qwen3"),
        "glm4_7": ("glm47", "qwen3"),
        "gemma4": ("gemma4", "gemma4"),
        "llama3_1": ("llama3_json", None),
        "deepseek_r1_distill": (None, "qwen3"),
        "smollm2": (None, None),
    }.items(),
    ids=json.dumps,
)
def test_parsers_are_picked_where_they_read_the_template(name, parsers):
    codec = codec_with_ends(name)
    choice = ParserChoice(codec, codec.tokenizer, codec.template.sources({}), {})
    assert (choice.tool_parser(), choice.reasoning_parser()) == parsers


FAMILIES = [
    "qwen3",
    "qwen3_5_think",
    "glm4_7",
    "gemma4",
    "llama3_1",
    "mistral_nemo",
    "qwen3_coder",
    "lfm2_2_5",
]


def random_round(rng, number, has_tools):
    """A reply, and what is said to it. Few have a word that some template looks for."""
    thought = rng.choice([None, None, f"Idea {number}"])
    word = rng.choice([""] * 9 + [" /no_think", " /think", "</think>", "<tool_response>"])
    user = [{"role": "user", "content": f"Say {number}{word}"}]
    if has_tools and rng.random() < 0.7:
        count, first = rng.choice([1, 1, 1, 2]), rng.choice([0, 2 * number])
        made = [call(TOOLS[at]["function"]["name"], first + at, city=f"City {number}") for at in range(count)]
        answers = [
            result | {"tool_call_id": each["id"]} for result, each in zip(results(count), made, strict=True)
        ]
        reply = assistant(rng.choice(["", "", "Well."]), thought, tool_calls=made)
        return reply, answers + user * (rng.random() < 0.1)
    rules = [{"role": "system", "content": f"Rule {number}"}] * (rng.random() < 0.07)
    return assistant(f"Text {number}", thought), rules + user


def play_at_random(name, seed, history, turns=14, **options):
    """The prompts and forks of a session whose agent now and then goes back, and the turns that warned."""
    rng, script, chat, seen = random.Random(f"{name} {seed}"), Script(name, history), list(USER), []
    if has_tools := "tools" in script.codec.template.source(options) and seed % 3 < 2:
        options["tools"] = TOOLS
    starts, render = [], script.codec.template.render
    for number in range(turns):
        reply, answers = random_round(rng, number, has_tools)
        try:  # the model writes as its template does, so that a difference lies in what the template rewrites
            prompt = render(chat, options)
            whole = render([*chat, reply], options | {"add_generation_prompt": False})
            text = whole[len(prompt) :].rstrip() if whole.startswith(prompt) else reply["content"] + "<eos>"
            render([*chat, reply, *answers], options)
        except InputError:
            continue
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            placement = script.ask(chat, text or "<eos>", reply, **options)
        seen.append((placement.ids, placement.why, placement.passed, len(caught)))
        starts.append(len(chat))
        chat = chat[: rng.choice(starts[-3:])] if rng.random() < 0.05 else [*chat, reply, *answers]
    return seen


def assert_as_whole(monkeypatch, name, seed, history, **options):
    ours = play_at_random(name, seed, history, **options)
    with monkeypatch.context() as patch:
        patch.setattr(excerpt, "_suffices", lambda *_: False)
        patch.setattr(ChatIndex, "_known_before", lambda *_: [])
        patch.setattr(HistoryRule, "only_appends", lambda *_: False)
        patch.setattr(Prompts, "_latest", property(lambda _: (None, []), lambda *_: None), raising=False)
        assert ours == play_at_random(name, seed, history, **options)
    return ours


@pytest.mark.parametrize("name", FAMILIES)
def test_a_session_that_reads_excerpts_has_the_tokens_of_one_that_reads_the_whole_chat(name, monkeypatch):
    assert assert_as_whole(monkeypatch, name, 0, None)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_so_it_has_with_every_template_over_longer_chats(name, monkeypatch):
    assert any(assert_as_whole(monkeypatch, name, seed, None, turns=20) for seed in (1, 2))


@pytest.mark.parametrize(
    "looks_back",
    [
        "{{ loop.index }}",
        "{{ loop.index % 3 }}",
        "{{ 'late' if loop.index > 60 }}",
        "{{ messages[:loop.index] | selectattr('role', 'eq', 'tool') | list | length }}",
        "{% for each in messages[:loop.index] if each.role == 'system' %}!{% endfor %}",
        "{% if '/no_think' in m.content %}{% set ns.mode = 'off' %}"
        "{% elif m.content.endswith('/think') %}{% set ns.mode = 'on' %}{% endif %}{{ ns.mode }}",
    ],
)
def test_so_it_has_with_a_template_that_counts_or_looks_for_a_word(looks_back, monkeypatch):
    template = (
        "{{ tools | tojson if tools }}{% set ns = namespace(mode='') %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}" + looks_back + "\n"
        "{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}<|im_end|>{% endfor %}"
        "{{ '<|im_start|>assistant' if add_generation_prompt }}"
    )
    assert assert_as_whole(monkeypatch, "qwen3", 0, "sampled", turns=40, chat_template=template)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_late_turn_renders_no_more_than_an_early_one(name, monkeypatch):
    script, chat, sizes = Script(name, "sampled"), list(USER), []
    apply = script.codec.template._apply
    monkeypatch.setattr(
        script.codec.template, "_apply", lambda *args: sizes.append(len(args[0])) or apply(*args)
    )
    for number in range(40):
        sizes.clear()
        script.ask(chat, "...<eos>", reply := assistant("", tool_calls=[call(number=number)]), tools=TOOLS)
        chat = [*chat, reply, results(1)[0] | {"tool_call_id": f"call{number:05}"}]
    assert max(sizes) <= 9 and not script.tree.forks
