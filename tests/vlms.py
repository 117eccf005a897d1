"""Two-layer vision models with their processors, and pictures to show them. Nothing is downloaded."""

import io

import numpy as np
import PIL.Image
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests import hybrids, tiny

_TEXT = tiny._DECODER | dict(
    vocab_size=tiny.VOCAB,
    pad_token_id=tiny.PAD,
    bos_token_id=tiny.BOS,
    eos_token_id=tiny.EOS,
    initializer_range=0.15,
    tie_word_embeddings=False,
)
_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<turn>{{ m['role'] }}\n"
    "{% if m['content'] is string %}{{ m['content'] }}{% else %}{% for part in m['content'] %}"
    "{{ 'PLACEHOLDER' if part['type'] == 'image' else part['text'] }}{% endfor %}{% endif %}</s>{{ '\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}<turn>assistant{{ '\\n' }}{% endif %}"
)
_QWEN_TOKENS = dict(
    image_token_id="<|image_pad|>",
    video_token_id="<|video_pad|>",
    vision_start_token_id="<|vision_start|>",
    vision_end_token_id="<|vision_end|>",
)
_QWEN_VISION = dict(
    depth=2, hidden_size=64, intermediate_size=64, num_heads=2, out_hidden_size=64, patch_size=4
)


def make_processor(kind):
    tokenizer = tiny.make_tokenizer()
    if kind == "idefics3":
        tiles = [f"<row_{row}_col_{col}>" for row in (1, 2) for col in (1, 2)]
        tokenizer.add_tokens(
            ["<image>", "<fake_token_around_image>", "<global-img>", *tiles], special_tokens=True
        )
        images = transformers.Idefics3ImageProcessor(
            size={"longest_edge": 64}, max_image_size={"longest_edge": 32}
        )
        template = _TEMPLATE.replace("PLACEHOLDER", "<image>")
        return transformers.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=template)
    tokenizer.add_tokens(list(_QWEN_TOKENS.values()), special_tokens=True)
    sizes = dict(patch_size=4, size={"shortest_edge": 256, "longest_edge": 4096})
    name = "Qwen2_5_VL" if kind == "qwen2_5_vl" else "Qwen3VL"
    videos = (
        transformers.Qwen2VLVideoProcessor if kind == "qwen2_5_vl" else transformers.Qwen3VLVideoProcessor
    )
    return getattr(transformers, f"{name}Processor")(
        image_processor=transformers.Qwen2VLImageProcessor(**sizes),
        tokenizer=tokenizer,
        video_processor=videos(**sizes),
        chat_template=_TEMPLATE.replace("PLACEHOLDER", "<|vision_start|><|image_pad|><|vision_end|>"),
    )


def _settings(kind):
    number = make_processor(kind).tokenizer.convert_tokens_to_ids
    if kind == "idefics3":
        vision = dict(hidden_size=64, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2)
        return dict(
            text_config=_TEXT | {"model_type": "llama"},
            vision_config=vision | dict(image_size=32, patch_size=8),
            image_token_id=number("<image>"),
            scale_factor=2,
            pad_token_id=tiny.PAD,
        )
    text, vision = dict(_TEXT), dict(_QWEN_VISION)
    rope = dict(rope_type="default", rope_theta=1e4, mrope_section=[6, 5, 5])
    if kind == "qwen2_5_vl":
        vision |= dict(window_size=16, fullatt_block_indexes=[1])
    else:
        rope |= dict(mrope_interleaved=True)
        vision |= dict(num_position_embeddings=64, deepstack_visual_indexes=[0] if "vl" in kind else [])
    if kind.startswith("qwen3_5"):
        text |= hybrids._LAYERS
        rope |= dict(mrope_section=[2, 1, 1], partial_rotary_factor=0.25)
    if kind.endswith("moe"):
        text |= dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=48, norm_topk_prob=True)
        text |= hybrids._EXPERTS if kind == "qwen3_5_moe" else {}
    marks = {name: number(token) for name, token in _QWEN_TOKENS.items()}
    return dict(text_config=text | {"rope_parameters": rope}, vision_config=vision, **marks)


def make_vlm(seed=0, kind="idefics3"):
    """Every tensor is random, so a tower that is not synced shows."""
    config = transformers.AutoConfig.for_model(kind, tie_word_embeddings=False, **_settings(kind))
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = transformers.AutoModelForImageTextToText.from_config(config).eval()
        for parameter in model.parameters():
            parameter.add_(0.05 * torch.randn_like(parameter))
    return model


def save_vlm(folder, seed=0, kind="idefics3"):
    make_vlm(seed, kind).save_pretrained(folder)
    make_processor(kind).save_pretrained(folder)
    if kind == "qwen3_vl_moe":  # it is published with its experts transposed
        stored = load_file(file := f"{folder}/model.safetensors")
        save_file(
            {n: (t.mT if ".experts." in n else t).clone().contiguous() for n, t in stored.items()},
            file,
            {"format": "pt"},
        )
    return str(folder)


def picture(seed=0, size=(48, 32)):
    return PIL.Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8))


def as_file(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def chat(*parts):
    """One user's message, in which whatever is no text is an image."""
    content = [
        {"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p} for p in parts
    ]
    return [{"role": "user", "content": content}]
