"""A tiny model that speaks Qwen3's chat format, and the settings that make its random weights call a tool."""

from importlib import resources

from rollout import Sampling
from tests import tiny

ADDED = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
ARGUMENTS = {
    "type": "object",
    "properties": {"a": {"type": "integer", "enum": [1, 2, 3]}, "b": {"type": "integer", "enum": [4, 5, 6]}},
    "required": ["a", "b"],
    "additionalProperties": False,
}
ADD = {"name": "add", "description": "Adds.", "parameters": ARGUMENTS, "strict": True}


def make_agent_tokenizer(texts=None):
    """With `texts` it learns their words."""
    tokenizer = tiny.make_tokenizer()
    if texts:
        tokenizer = tokenizer.train_new_from_iterator(texts, 4096, show_progress=False)
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>", "additional_special_tokens": ["<|im_start|>"]})
    tokenizer.add_tokens(ADDED)
    tokenizer.chat_template = (resources.files("trl") / "chat_templates" / "qwen3.jinja").read_text()
    return tokenizer


def save_agent_model(folder):
    tokenizer = make_agent_tokenizer()
    tiny.make_model(max_position_embeddings=2048, eos_token_id=tokenizer.eos_token_id).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def brisk():
    """A logit bias under which thinking ends after some tokens, and JSON has little white space."""
    tokenizer = make_agent_tokenizer()
    ids = {text: tokenizer.encode(text, add_special_tokens=False)[0] for text in [*ADDED, *" \n\t\r"]}
    bias = dict.fromkeys([*tokenizer.all_special_ids, *(ids[text] for text in ADDED)], -30.0)
    bias |= {ids[text]: -8.0 for text in " \n\t\r"}
    return bias | {ids["</think>"]: 4.0, tokenizer.eos_token_id: 3.0}


def scripted(tokenizer, reply, params, body, _defaults, _thinking):
    """The gateway's `to_sampling`, with `reply` in place of any grammar. Each tag is one token."""
    from rollout.gateway.sampling import to_sampling

    params.structured_outputs = None
    bias = dict.fromkeys(tokenizer.convert_tokens_to_ids(ADDED), 50.0)
    return to_sampling(params, body, Sampling(choice=[reply], logit_bias=bias), None)
