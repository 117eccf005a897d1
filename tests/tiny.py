"""Two-layer random models with a small byte-level tokenizer. Nothing is downloaded."""

from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

PAD, BOS, EOS, TURN = 0, 1, 2, 3
VOCAB = 320  # a little above the tokenizer's size, as in real checkpoints
SPECIAL = ["<pad>", "<s>", "</s>", "<turn>"]
MERGES = ["t h", "h e", "i n", "e r", "a n", "o n", "r e", "a t", "Ġ t", "Ġ a", "th e", '" :', '{ "', '" }']
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<turn>{{ m['role'] }}\n{{ m['content'] }}</s>{{ '\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}<turn>assistant{{ '\\n' }}{% endif %}"
)

_DECODER = dict(
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=2,
    num_key_value_heads=2,
    head_dim=32,
    max_position_embeddings=1024,
    tie_word_embeddings=True,
)
_SHAPES = {
    "gpt2": dict(n_embd=64, n_layer=2, n_head=2, n_positions=1024),
    "qwen3_moe": dict(_DECODER, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=64),
    "mixtral": dict(_DECODER, num_local_experts=4, num_experts_per_tok=2, tie_word_embeddings=False),
}


def make_tokenizer():
    pieces = SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet()) + [m.replace(" ", "") for m in MERGES]
    merges = [tuple(merge.split()) for merge in MERGES]
    backend = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    backend.add_special_tokens(SPECIAL)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        chat_template=CHAT_TEMPLATE,
    )


def make_model(seed=0, kind="llama", **overrides):
    """The wide initialisation gives peaked logits, since flat ones would hide errors."""
    settings = dict(vocab_size=VOCAB, pad_token_id=PAD, bos_token_id=BOS, eos_token_id=EOS)
    settings |= dict(initializer_range=0.15) | _SHAPES.get(kind, _DECODER) | overrides
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **settings)).eval()


def save_model(folder, seed=0, kind="llama", **overrides):
    make_model(seed, kind, **overrides).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return str(Path(folder))


def with_lora(model, seed=0, **settings):
    """Both factors are random, so the adapter changes every logprob."""
    import peft

    defaults = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "init_lora_weights": False}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return peft.get_peft_model(model, peft.LoraConfig(**defaults | settings)).eval()
