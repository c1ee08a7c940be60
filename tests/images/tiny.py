"""Tiny random vision-language targets with their real processors, and the Hugging Face model's own completions."""

import base64
import io
import json

import numpy as np
import PIL.Image
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from specdec.target.describe import inspect_target
from specdec.target.image_processor import ImageProcessor
from specdec.target.vision import on_device
from tests.tiny import FAMILIES, SIZES, tokenizer

TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TOWER |= {"initializer_range": 0.3, "image_size": 8, "patch_size": 4}
QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "depth": 2, "num_heads": 2, "out_hidden_size": 64}
QWEN_TOWER |= {"patch_size": 4, "initializer_range": 0.3}
AXES = {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0, "mrope_section": [4, 2, 2]}}
PARTIAL_AXES = {"rope_parameters": AXES["rope_parameters"] | {"partial_rotary_factor": 0.5}}
QWEN_PIXELS = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 4, "merge_size": 2}
QWEN_PIXELS |= {"size": {"shortest_edge": 64, "longest_edge": 1024}}
GEMMA = {"boi_token": "<boi>", "eoi_token": "<eoi>", "image_token": "<soft>"}
SOUND = {"pad_token": "<turn>", "boa_token": "<boa>", "eoa_token": "<eoa>", "audio_token": "<audio>"}
QWEN = {"vision_start_token": "<start>", "vision_end_token": "<stop>", "image_token": "<pad>", "video_token": "<vid>"}
QWEN_MARK = "<start><pad><stop>"
# For each family: its text and its tower, its processor's two configs, its tokens, and the template's mark of an image.
SEEING = {
    "idefics3": (
        {"model_type": "llama"},
        {"vision_config": TOWER | {"image_size": 16}, "scale_factor": 2},
        {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}},
        {"image_seq_len": 4},
        {"fake_image_token": "<fake_token_around_image>", "image_token": "<image>", "last_token": "<end_of_utterance>"},
        "<image>",
    ),
    "qwen2_5_vl": (
        AXES,
        {"vision_config": QWEN_TOWER | {"window_size": 16, "fullatt_block_indexes": [1]}},
        *(QWEN_PIXELS, {}, QWEN, QWEN_MARK),
    ),
    "qwen3_vl": (
        AXES | {"head_dim": 16},
        {"vision_config": QWEN_TOWER | {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 16}},
        *(QWEN_PIXELS, {}, QWEN, QWEN_MARK),
    ),
    "qwen3_5": (
        FAMILIES["qwen3_5_text"] | PARTIAL_AXES,
        {"vision_config": QWEN_TOWER | {"num_position_embeddings": 16}},
        *(QWEN_PIXELS, {}, QWEN, QWEN_MARK),
    ),
    "gemma3": (
        FAMILIES["gemma3_text"],
        {"vision_config": TOWER | {"image_size": 12}, "mm_tokens_per_image": 9},
        *({"size": {"height": 12, "width": 12}}, {"image_seq_length": 9}, GEMMA, "<boi>"),
    ),
    "gemma4": (
        FAMILIES["gemma4_text"] | {"use_bidirectional_attention": "vision", "vocab_size_per_layer_input": 272},
        {"vision_config": TOWER | {"num_key_value_heads": 2, "head_dim": 8, "pooling_kernel_size": 2}},
        *({"patch_size": 4, "pooling_kernel_size": 2, "max_soft_tokens": 70}, {}, GEMMA | SOUND, "<soft>"),
    ),
    "mistral3": (
        {"model_type": "mistral"},
        {"vision_config": TOWER | {"model_type": "pixtral", "image_size": 32, "head_dim": 8}},
        {"image_processor_type": "PixtralImageProcessor", "size": {"longest_edge": 32}, "patch_size": 4},
        {"patch_size": 4, "spatial_merge_size": 2},
        {"image_token": "[IMG]", "break_token": "[IMG_BREAK]", "last_token": "[IMG_END]"},
        "[IMG]",
    ),
}
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<turn>{{ m.role }}\n{% for part in m.content %}"
    "{{ 'MARK' if part.type == 'image' else part.text }}{% endfor %}<end>{% endfor %}<turn>assistant\n"
)


@torch.no_grad()
def save_seeing(family, folder):
    text, whole, pixels, processor, tokens, mark = SEEING[family]
    own = tokenizer(TEMPLATE.replace("MARK", mark))
    own.add_special_tokens({"extra_special_tokens": ["<turn>", *tokens.values()]})
    own.save_pretrained(folder)
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | tokens))
    ids = {f"{name}_id": own.convert_tokens_to_ids(token) for name, token in tokens.items()}
    text = SIZES | {"vocab_size": 272, "pad_token_id": 2} | text
    config = AutoConfig.for_model(family, text_config=text, tie_word_embeddings=False, **whole)
    for name, token in ids.items():
        setattr(config, name, token)
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config)
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1 or "mm_input_projection" in name:
            parameter.add_(torch.randn_like(parameter) * 0.2)
        elif "connector" in name or "projector" in name:
            parameter.normal_(std=0.2)
    model.save_pretrained(folder)
    kind = {"image_processor_type": f"{family.title()}ImageProcessor"}
    (folder / "preprocessor_config.json").write_text(json.dumps(kind | pixels))
    (folder / "processor_config.json").write_text(json.dumps(processor))


def png(seed, size=(32, 16), kind="PNG"):
    pixels = np.random.default_rng(seed).integers(256, size=(*size[::-1], 3), dtype=np.uint8)
    PIL.Image.fromarray(pixels).save(file := io.BytesIO(), kind)
    return file.getvalue()


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def asking(*parts):
    """Bytes are images."""
    content = [
        {"type": "image_url", "image_url": {"url": data_url(part)}}
        if isinstance(part, bytes)
        else {"type": "text", "text": part}
        for part in parts
    ]
    return [{"role": "user", "content": content}]


class Stock:
    def __init__(self, folder):
        self.model = AutoModelForImageTextToText.from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager"
        ).eval()
        self.processor = ImageProcessor(inspect_target(folder)).hf_processor

    def inputs(self, parts, template=None, **options):
        content = [{"type": "image"} if isinstance(part, bytes) else {"type": "text", "text": part} for part in parts]
        text = self.processor.tokenizer.apply_chat_template(
            [{"role": "user", "content": content}], chat_template=template, tokenize=False, add_generation_prompt=True
        )
        images = [PIL.Image.open(io.BytesIO(part)) for part in parts if isinstance(part, bytes)]
        options |= {"images": [images]} if images else {}
        inputs = self.processor(text=[text], add_special_tokens=False, return_tensors="pt", **options)
        return on_device(inputs, "cpu", torch.float32)

    def answer(self, parts, count, **options):
        inputs = self.inputs(parts, **options)
        tokens = self.model.generate(**inputs, do_sample=False, max_new_tokens=count, eos_token_id=[])
        return tokens[0, inputs["input_ids"].shape[1] :].tolist()
