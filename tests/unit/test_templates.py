"""Every chat template that TRL ships: a prompt or an episode holds what it renders, or the call says why it cannot."""

import functools
import json
import re
from importlib import resources
from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from rollout import InputError, Sampling
from rollout.models.tokenizer import settings_of
from rollout.prompts.chat import as_messages
from rollout.prompts.codec import Codec
from rollout.prompts.rows import Options
from rollout.prompts.template import ChatTemplate
from rollout.prompts.turns import continuation

FOLDER = resources.files("trl") / "chat_templates"
NAMES = sorted(each.name.removesuffix(".jinja") for each in FOLDER.iterdir() if each.name.endswith(".jinja"))
SPECIAL = re.compile(
    r"<\|[\w:]+\|?>|<\w+\|>|<\uff5c[^>]+>|</s>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]|</?(?:think|tool_call|assistant)>"
)
USER = [{"role": "user", "content": "Question"}]
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "Looks it up.",
            "parameters": {
                "type": "object",
                "properties": {"city": {"type": "string", "description": "Where."}},
            },
        },
    }
    for name in ("weather", "clock")
]


def calls(count):
    functions = [{"name": tool["function"]["name"], "arguments": {"city": "LAST"}} for tool in TOOLS[:count]]
    return [{"id": f"call{i:05}", "type": "function", "function": each} for i, each in enumerate(functions)]


def results(count):
    return [
        {
            "role": "tool",
            "name": each["function"]["name"],
            "tool_call_id": each["id"],
            "content": f"Result {i}",
        }
        for i, each in enumerate(calls(count))
    ]


AGAIN = [{"role": "user", "content": "Again"}]
SCENES = {
    "text": ({"content": "LAST"}, AGAIN),
    "reasoning": ({"content": "LAST", "reasoning_content": "Hmm.", "thinking": "Hmm."}, AGAIN),
    "a tool": ({"content": "", "tool_calls": calls(1)}, results(1)),
    "parallel tools": ({"content": "", "tool_calls": calls(2)}, results(2)),
}


@functools.cache
def codec_of(name):
    source = (FOLDER / f"{name}.jinja").read_text()
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({piece: i for i, piece in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    backend.add_special_tokens(["<bos>", "<eos>", *sorted(set(SPECIAL.findall(source)))])
    backend.post_processor = processors.TemplateProcessing(single="<bos> $A", special_tokens=[("<bos>", 256)])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<bos>", eos_token="<eos>", chat_template=source
    )
    model = SimpleNamespace(
        tokenizer_json=backend.to_str(),
        vision=None,
        why_no_images="it has no tower",
        tokenizer_settings=settings_of(tokenizer),
        vocab_size=backend.get_vocab_size(),
        max_model_len=1 << 16,
        eos_token_ids=(257,),
        thinking_ids=(),
    )
    return Codec(model, 1000)


def ids_of(codec, text):
    return codec.encode_text(text, special_tokens=False)


def text_of(codec, ids):
    return codec.backend.decode(ids, skip_special_tokens=False)


def prompt(name, item, **options):
    request = codec_of(name).prepare(0, item, Sampling(), 0, Options(options))
    return request.error or text_of(codec_of(name), request.prompt_ids)


def play(name, scene):
    """What follows the reply's last word in the template's own text and in an episode, or why there is no such text."""
    codec, (reply, observed) = codec_of(name), SCENES[scene]
    options = {"tools": TOOLS} if "tool_calls" in reply and "tools" in codec.template.source({}) else {}
    chat = as_messages([*USER, {"role": "assistant", **reply}])
    try:
        whole = codec.template.render([*chat, *observed], options).rpartition("LAST")[2]
        alone = codec.template.render(chat, options | {"add_generation_prompt": False}).rpartition("LAST")[2]
    except InputError as error:
        return None, str(error)
    # A model stops at the last special token of its turn, or else at the next speaker's.
    own, following = ids_of(codec, alone), ids_of(codec, whole)
    ends = [at for at, token in enumerate(own) if token >= 256]
    if name.startswith(("llama3_1_v2", "llava")):  # these begin the next turn unasked
        ends = ends[:1]
    if not ends or (name.startswith("glm") and "training" not in name):
        own = following[
            : next((at + 1 for at, t in enumerate(following) if t >= 256 and at >= len(own)), len(own))
        ]
    else:
        own = own[: ends[-1] + 1]
    codec.model.eos_token_ids = (257, *(token for token in own[-1:] if token >= 256))
    said = ids_of(codec, "LAST") + own
    (ids, _), _ = continuation(codec, USER, said, observed, options)
    # Some templates end the last reply in another way than an earlier one, and what was sampled must stay.
    if own != following[: len(own)]:
        kept = next(at for at, pair in enumerate(zip(own, following, strict=False)) if len({*pair}) > 1)
        own = following[: kept + (not name.startswith("phi"))]
    return whole, text_of(codec, own + ids)


@pytest.mark.parametrize("name", NAMES)
def test_content_in_parts_gives_the_same_prompt_as_text_and_one_bos(name):
    plain = prompt(name, USER)
    assert plain.count("Question") == 1
    assert prompt(name, [{"role": "user", "content": [{"type": "text", "text": "Question"}]}]) == plain
    assert prompt(name, plain) == (plain if plain.startswith("<bos>") else f"<bos>{plain}")


@pytest.mark.parametrize("name", NAMES)
def test_an_episode_holds_what_the_template_renders(name):
    outcomes = {scene: play(name, scene) for scene in SCENES}
    wrong = {}
    for scene, (whole, ours) in outcomes.items():
        if whole is None:
            assert re.search("leaves out|refused the messages", ours), ours
        elif ours != whole:
            wrong[scene] = whole, ours
    assert not wrong
    assert outcomes["text"][0] is not None
    if re.match(
        "qwen(2_5|3|3_5_think|3_coder)$|gptoss$|llama3_1$|glm4moe$|deepseekv3$|lfm2_2_5$|gemma4$", name
    ):
        assert outcomes["a tool"][0] is not None, outcomes["a tool"][1]


@pytest.mark.parametrize(
    ("name", "reply", "following"),
    [
        ("gptoss", "Hi<|return|>", "<|start|>user<|message|>Again<|end|><|start|>assistant"),
        ("gptoss", "Hi<|end|>", "<|start|>user<|message|>Again<|end|><|start|>assistant"),
        ("gptoss", "Hi, cut short", "<|end|><|start|>user<|message|>Again<|end|><|start|>assistant"),
        ("llama3_1", "Hi<|eom_id|>", "<|start_header_id|>user<|end_header_id|>\n\nAgain<|eot_id|>"),
        ("qwen3", "Hi<eos>", "<|im_end|>\n<|im_start|>user\nAgain<|im_end|>\n<|im_start|>assistant\n"),
        ("glm4moe", "Hi<|observation|>", "<|user|>\nAgain<|assistant|>"),
    ],
)
def test_each_end_of_a_turn_is_followed_by_the_next_turn(name, reply, following):
    codec = codec_of(name)
    said = ids_of(codec, reply)
    codec.model.eos_token_ids = (257, *(token for token in said[-1:] if token >= 256))
    assert text_of(codec, continuation(codec, USER, said, AGAIN, {})[0].ids).startswith(following)


@pytest.mark.parametrize(
    ("name", "begun", "reply", "closing"),
    [
        ("qwen3", "", "<think>\nSo", "</think>"),
        ("qwen3", "<think>\nSo", " far", "</think>"),
        ("qwen3", "", "<think>\nSo</think>It is", ""),
        ("qwen3", "", "<think>\nSo<|im_end|>", ""),
        ("qwen3", "", '<tool_call>\n{"text": "<think>', "</tool_call>"),
        ("qwen3", "", "<tool_call>{}</tool_call><tool_call>{}</tool", "_call>"),
        ("qwen3", "", "It reads [THINK] and <function=", ""),
        ("qwen3_5_think", "", "So", "</think>"),
        ("qwen3_5_nothink", "", "So", ""),
        (
            "qwen3_coder",
            "",
            "<tool_call>\n<function=f>\n<parameter=a>\n1",
            "</parameter></function></tool_call>",
        ),
        ("deepseek_r1_distill", "", "So", "</think>"),
        ("glm4_7", "", "</think><tool_call>f<arg_key>a</arg_key><arg_value>1", "</arg_value></tool_call>"),
        ("gemma4", "", "<|channel>thought\nSo", "<channel|>"),
        ("gemma4", "", '<|tool_call>call:f{a:<|"|>x', '<|"|><tool_call|>'),
        ("mistral_medium_3_5", "", "[THINK]So", "[/THINK]"),
        ("lfm2_2_5", "", "<|tool_call_start|>[f(", "<|tool_call_end|>"),
    ],
)
def test_a_turn_that_was_cut_off_is_closed(name, begun, reply, closing):
    codec, question = codec_of(name), [{"role": "user", "content": "Is <think> or <tool_call> a tag?"}]
    codec.model.eos_token_ids = (257,)
    before = ids_of(codec, codec.template.render(question, {}) + begun)
    ours = continuation(codec, question, ids_of(codec, reply), AGAIN, {}, before=reversed(before))[0]
    ended = "Hi<|im_end|>" if reply.endswith("<|im_end|>") else "Hi"
    usual = continuation(codec, question, ids_of(codec, ended), AGAIN, {})[0]
    assert text_of(codec, ours.ids) == closing + text_of(codec, usual.ids)


@pytest.mark.parametrize("name", NAMES)
def test_a_call_that_was_cut_off_gets_the_markers_that_its_template_ends_it_with(name):
    codec, (reply, observed) = codec_of(name), SCENES["a tool"]
    whole, _ = play(name, "a tool")
    if whole is None:
        return
    options = {"tools": TOOLS} if "tools" in codec.template.source({}) else {}
    text = codec.template.render(as_messages([*USER, {"role": "assistant", **reply}, *observed]), options)
    said = text.rpartition("Question")[2].rpartition("LAST")[0] + "LAST"
    ours = text_of(codec, continuation(codec, USER, ids_of(codec, said), observed, options)[0].ids)
    tags = re.compile(r"<[^<>]+>").findall
    assert [tag for tag in tags(ours) if tag in whole] == tags(whole)  # some templates leave one out


@pytest.mark.parametrize("way", ["keyword", "name", "tools", "processor"])
def test_the_template_that_renders_a_chat_is_the_one_that_is_inspected(way, caplog):
    codec, other = Codec(codec_of("llama3_1").model, 1000), codec_of("qwen3").tokenizer.chat_template
    llama, question = codec.tokenizer.chat_template, USER
    codec.tokenizer.chat_template = (
        {"default": other, "tool_use": llama} if way in ("name", "tools") else other
    )
    options = {
        "keyword": {"chat_template": llama},
        "name": {"chat_template": "tool_use"},
        "tools": {"tools": TOOLS},
    }
    if way == "processor":
        codec.template = ChatTemplate(codec.tokenizer, llama)
        question = [{"role": "user", "content": [{"type": "image", "image": None}]}]
        assert codec.template.source({}) == other
    options = options.get(way, {})
    assert codec.template.source(options, has_images=question is not USER) == llama
    assert llama in codec.template.sources(options)
    if question is USER:
        said = ids_of(codec, "Hi<|eom_id|>")
        codec.model.eos_token_ids = (257, said[-1])
        (ids, _), _ = continuation(codec, USER, said, AGAIN, options | {"enable_thinking": True})
        assert text_of(codec, ids).startswith("<|start_header_id|>user")
        assert "never reads 'enable_thinking'" in caplog.text


def test_gpt_oss_takes_a_result_for_the_tool_that_the_reply_called():
    codec, result = codec_of("gptoss"), [{"role": "tool", "content": "Sunny"}]
    said = ids_of(codec, '<|channel|>commentary to=functions.clock json<|message|>{"city": "Oslo"}<|call|>')
    codec.model.eos_token_ids = (257, said[-1])
    following = text_of(codec, continuation(codec, USER, said, result, {"tools": TOOLS})[0].ids)
    assert following.startswith(
        '<|start|>functions.clock to=assistant<|channel|>commentary<|message|>"Sunny"'
    )
    with pytest.raises(InputError, match="give the message its 'name'"):
        continuation(codec, USER, ids_of(codec, "Hm<|call|>"), result, {"tools": TOOLS})


def test_a_tool_that_the_reply_only_mentions_is_not_taken_for_the_one_that_it_called():
    codec = codec_of("gemma4")
    said = ids_of(codec, "Not the clock. <|tool_call>call:weather{city:x}<tool_call|>")
    (ids, _), _ = continuation(codec, USER, said, [{"role": "tool", "content": "Sunny"}], {"tools": TOOLS})
    assert "response:weather" in text_of(codec, ids)


def test_keywords_and_a_rows_tools_reach_the_template():
    assert prompt("qwen3", USER, enable_thinking=False).endswith("<think>\n\n</think>\n\n")
    row = {"prompt": USER, "tools": json.dumps(TOOLS[1:]), "chat_template_kwargs": {"enable_thinking": True}}
    text = prompt("qwen3", row, tools=TOOLS[:1], enable_thinking=False)
    assert "clock" in text and "weather" not in text and text.endswith("assistant\n")
    begun = [*USER, {"role": "assistant", "content": "It is"}]
    assert prompt("llama3_1", begun, continue_final_message=True).endswith(
        "assistant<|end_header_id|>\n\nIt is"
    )


def test_arguments_as_json_text_give_the_same_prompt():
    (call,) = calls(1)
    as_text = call | {"function": call["function"] | {"arguments": '{"city": "LAST"}'}}
    for name in ("qwen3", "llama3_1", "gptoss", "deepseekv3", "glm4moe"):
        chats = (
            [*USER, {"role": "assistant", "tool_calls": [each]}, *results(1)] for each in (call, as_text)
        )
        one, other = (prompt(name, chat) for chat in chats)
        assert one == other and "LAST" in one and "None" not in one


@pytest.mark.parametrize(
    ("name", "item", "cause"),
    [
        ("smollm2", {"prompt": USER, "tools": TOOLS}, "leaves out the tool 'weather'"),
        ("qwen3", {"prompt": "Question", "tools": TOOLS}, "tools need a chat"),
        (
            "qwen3",
            [{"role": "narrator", "content": "Once"}, *USER],
            "leaves out the content of message 0 (narrator)",
        ),
        (
            "qwen3",
            [{"role": "user", "content": [{"type": "image", "url": "a.png"}]}],
            "takes no images: it has no tower",
        ),
        ("qwen3", {"prompt": USER, "tools": [{"function": "f"}]}, "tool 0 must be a JSON schema"),
        ("qwen3", {"prompt": USER, "chat_template_kwargs": {1: 2}}, "with names for keys"),
        ("qwen3", [{"role": "assistant", "tool_calls": [{"name": "f", "args": {"a": 1j}}]}], "are not JSON"),
        ("qwen3", [{"role": "user", "content": 7}], "content must be text or a list of parts, not int"),
        ("qwen3", {"prompt": USER, "chat_template_kwargs": {"tokenize": True}}, "cannot set 'tokenize'"),
    ],
)
def test_what_cannot_be_rendered_is_refused_with_the_cause(name, item, cause):
    assert cause in prompt(name, item)
