"""Tiny random vision-language models with real processors, and pictures to train them on."""

import copy
import importlib
import io
import json
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText
from transformers.utils import is_torchvision_available

from runner.model.processor_classes import processor_class_of

from support import families, tiny

_TEXT = families.text_model(model_type="llama")
_PATCHES = {"image_size": 16, "patch_size": 8}
_CLIP = {
    "text_config": _TEXT,
    "vision_config": families.tower(
        model_type="clip_vision_model", num_hidden_layers=2, **_PATCHES
    ),
}
_SQUARE = {"size": {"shortest_edge": 16}, "crop_size": {"height": 16, "width": 16}}
_LLAVA = {
    "patch_size": 8,
    "vision_feature_select_strategy": "default",
    "num_additional_image_tokens": 1,
}
_QWEN_TOWER = {"patch_size": 4, "temporal_patch_size": 2, "spatial_merge_size": 2}
_QWEN_PIXELS = {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 1024}}
_QWEN_MARK = "<|vision_start|><|image_pad|><|vision_end|>"
_QWEN35 = copy.deepcopy(families.FAMILIES["qwen3_5_mm"])
_QWEN35["vision_config"] |= _QWEN_TOWER
_TILES = {
    "config": {
        "text_config": _TEXT,
        "vision_config": families.tower(**_PATCHES),
        "scale_factor": 1,
    },
    "mark": "<image>",
    "tokens": ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"],
    "pixels": {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}},
    "settings": {"image_seq_len": 4},
}

# Each family's config, the text that its template writes for an image, its special tokens (the
# placeholder first), and the settings of its processor. LLaVA-NeXT and Qwen3-VL take no features.
KINDS = {
    "idefics3": _TILES | {"classes": ("idefics3", "Idefics3")},
    "smolvlm": _TILES | {"classes": ("smolvlm", "SmolVLM")},
    "gemma3": {
        "config": families.FAMILIES["gemma3_mm"],
        "mark": "<start_of_image>",
        "tokens": ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
        "named": ["image_token", "boi_token", "eoi_token"],
        "classes": ("gemma3", "Gemma3"),
        "pixels": {"size": {"height": 16, "width": 16}},
        "settings": {"image_seq_length": 4},
    },
    "qwen3_5": {
        "config": _QWEN35,
        "mark": _QWEN_MARK,
        "tokens": ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"],
        "classes": ("qwen2_vl", "Qwen2VL"),
        "pixels": _QWEN_PIXELS,
    },
    "mistral3": {
        "config": families.FAMILIES["mistral3_mm"]
        | {
            "vision_config": families.tower(
                model_type="pixtral", head_dim=8, image_size=32, patch_size=8
            )
        },
        "mark": "[IMG]",
        "tokens": ["[IMG]", "[IMG_BREAK]", "[IMG_END]"],
        "classes": ("pixtral", "Pixtral"),
        "pixels": {"size": {"longest_edge": 32}, "patch_size": {"height": 8, "width": 8}},
        "settings": {"patch_size": 8, "spatial_merge_size": 2},
    },
    "llava": {
        "config": _CLIP,
        "mark": "<image>\n",
        "tokens": ["<image>"],
        "classes": ("llava", "Llava"),
        "pixels": _SQUARE,
        "settings": _LLAVA,
    },
    "llava_next": {
        "config": _CLIP | {"image_grid_pinpoints": [[16, 32], [32, 16], [32, 32]]},
        "mark": "<image>\n",
        "tokens": ["<image>"],
        "classes": ("llava_next", "LlavaNext"),
        "pixels": _SQUARE | {"image_grid_pinpoints": [[16, 32], [32, 16], [32, 32]]},
        "settings": _LLAVA,
    },
    "qwen3_vl": {
        "config": {
            "text_config": families.text_model(**families.rope("default", mrope_section=[2] * 3)),
            "vision_config": _QWEN35["vision_config"] | {"deepstack_visual_indexes": [0]},
        },
        "mark": _QWEN_MARK,
        "tokens": ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"],
        "classes": ("qwen2_vl", "Qwen2VL"),
        "pixels": _QWEN_PIXELS,
    },
}
KINDS["qwen3_5_moe"] = KINDS["qwen3_5"] | {
    "config": _QWEN35
    | {
        "text_config": _QWEN35["text_config"]
        | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
        | {"shared_expert_intermediate_size": 24}
    }
}
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type == 'image' %}{{ MARK }}{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def plain_processor(kind, **changes):
    """Transformers' own processor. Its part for video is left out, as that needs torchvision."""
    family = KINDS[kind]
    tokenizer = families.tokenizer_for(_TEMPLATE.replace("MARK", json.dumps(family["mark"])))
    tokenizer.add_special_tokens({"additional_special_tokens": family["tokens"]})
    named = dict(zip(family.get("named", []), family["tokens"], strict=False))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer.backend_tokenizer,
        **tokenizer.special_tokens_map,
        extra_special_tokens=named,
        chat_template=tokenizer.chat_template,
    )
    module, name = family["classes"]
    if is_torchvision_available():
        pixels = getattr(transformers, f"{name}ImageProcessor")
    else:
        module = importlib.import_module(
            f"transformers.models.{module}.image_processing_pil_{module}"
        )
        pixels = getattr(module, f"{name}ImageProcessorPil")
    image_processor = pixels(**family["pixels"] | changes)
    stock = processor_class_of(AutoConfig.for_model(kind))
    unchecked = type(stock.__name__, (stock,), {"check_argument_for_proper_class": lambda *_: None})
    parts = dict.fromkeys(stock.get_attributes())
    parts |= {"image_processor": image_processor, "tokenizer": tokenizer}
    return unchecked(**parts, **family.get("settings", {}), chat_template=tokenizer.chat_template)


def save_model(kind, folder):
    processor = plain_processor(kind)
    ids = processor.tokenizer.convert_tokens_to_ids(KINDS[kind]["tokens"])
    config = AutoConfig.for_model(kind, **copy.deepcopy(KINDS[kind]["config"]))
    config.image_token_id = ids[0]
    if kind.startswith("qwen"):
        config.vision_start_token_id, config.vision_end_token_id, config.video_token_id = ids[1:]
    config.pad_token_id = 2
    # With a tied head, a random model only repeats its last token.
    config.tie_word_embeddings = config.text_config.tie_word_embeddings = False
    torch.manual_seed(1)
    model = AutoModelForImageTextToText.from_config(config)
    # As they start, some projectors give nothing or next to nothing, whatever the image.
    language = {*model.get_decoder().parameters(), *model.get_output_embeddings().parameters()}
    for weight in model.parameters():
        if weight.ndim > 1 and weight not in language:
            torch.nn.init.normal_(weight, std=0.2)
    model.save_pretrained(folder)
    processor.tokenizer.save_pretrained(folder)
    settings = json.loads(processor.to_json_string())
    if "video_processor" in processor.get_attributes():
        name = type(processor).__name__.replace("Processor", "VideoProcessor")
        settings["video_processor"] = {"video_processor_type": name}
    if kind == "idefics3":  # This is how older models store their processors.
        Path(folder, "preprocessor_config.json").write_text(
            json.dumps(settings.pop("image_processor"))
        )
    Path(folder, "processor_config.json").write_text(json.dumps(settings))
    return Path(folder)


def picture(seed, size=None):
    random = np.random.RandomState(seed)
    size = size or tuple(random.choice([16, 24, 40], 2))
    return Image.fromarray(random.randint(256, size=(2, 2, 3), dtype=np.uint8)).resize(size)


def encoded(image, format="PNG", **options):
    data = io.BytesIO()
    image.save(data, format, **options)
    return data.getvalue()


def save_picture(seed, folder="pictures", size=None):
    path = Path(folder, f"{seed}.png")
    path.parent.mkdir(parents=True, exist_ok=True)
    picture(seed, size).save(path)
    return str(path)


def turn(role, *parts):
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image", "path": save_picture(part)}
        for part in parts
    ]
    return {"role": role, "content": content}


def mixed_chats():
    """Rows with one image, several, none, and the same as another, and one with two answers."""
    chats = [
        [turn("user", 0, "the owl sees"), turn("assistant", "red fox")],
        [turn("user", 1, "the owl sees"), turn("assistant", "blue cat")],
        [turn("user", 0, "the cat sees"), turn("assistant", "green owl")],
        [turn("user", "the big", 2, "and", 3, 2), turn("assistant", "old fox runs")],
        [turn("user", "the owl sees"), turn("assistant", "the cat")],
        [
            *(turn("user", 4), turn("assistant", "red")),
            *(turn("user", "and", 5), turn("assistant", "big blue owl")),
        ],
    ]
    tiny.write_rows("chats.jsonl", [{"messages": chat} for chat in chats])
    return chats


def plain_inputs(processor, messages, **options):
    return transformers.ProcessorMixin.apply_chat_template(
        processor,
        copy.deepcopy(messages),
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        **options,
    )


def plain_loss(model, processor, chats):
    """The mean loss on all answers and their stop tokens, each chat going through by itself."""
    total = tokens = 0
    for chat in chats:
        inputs = plain_inputs(processor, chat)
        labels = torch.full_like(inputs["input_ids"], -100)
        for answer in range(1, len(chat), 2):
            start = plain_inputs(
                processor, chat[:answer], add_generation_prompt=True
            ).input_ids.shape[1]
            end = plain_inputs(processor, chat[: answer + 1]).input_ids.shape[1] - 1
            labels[0, start:end] = inputs["input_ids"][0, start:end]
        count = int((labels >= 0).sum())
        total = total + model(**inputs, labels=labels, use_cache=False).loss * count
        tokens += count
    return total / tokens


def plain_answer(model, processor, messages, tokens):
    inputs = plain_inputs(processor, messages, add_generation_prompt=True)
    stops = processor.tokenizer.convert_tokens_to_ids(["<|im_end|>", "</s>"])
    ids = model.generate(**inputs, do_sample=False, max_new_tokens=tokens, eos_token_id=stops)
    written = [
        token for token in ids[0, inputs["input_ids"].shape[1] :].tolist() if token not in stops
    ]
    return processor.tokenizer.backend_tokenizer.decode(written, skip_special_tokens=False)
