"""Write the bundled story samples by sampling SmolLM2-135M-Instruct and filtering the result.

    python scripts/sample_stories.py stories 1000000 runner/samples/stories.jsonl
    python scripts/sample_stories.py fables 120000 runner/samples/story_examples.jsonl
"""

import argparse
import json
import random
import re
from collections.abc import Iterator
from typing import Any

import torch
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SLOTS, MAX_TOKENS = 64, 352

NAMES = """Lily Tom Mia Ben Sam Anna Max Zoe Leo Emma Omar Nina Finn Rosa Kai Ada Ravi Lucy Theo Mei
Jack Sara Noah Ivy Hugo Amy Eli Tara Milo Ruby""".split()
ANIMALS = """fox crow mouse lion rabbit turtle owl frog bear ant duck goat wolf cat dog bee pig hen
squirrel deer fish snail horse sheep""".split()
THINGS = """kite ball hat boat cake key drum shell apple blanket box map bell seed balloon book boot
ladder lamp puzzle sock feather cookie wagon umbrella flower stone spoon coin snowman""".split()
PLACES = "park farm beach forest garden kitchen school pond hill market river barn meadow".split()
DEEDS = "finds loses shares fixes hides wants drops makes borrows paints".split()
TRAITS = "proud greedy lazy clever shy kind vain hungry foolish patient tiny old".split()
OPENINGS = ["Once upon a time,", "One day,", "One morning,", "There was once", "One rainy day,"]
UNWANTED = re.compile(
    r"[^ -~\n]|[*#\[\]<>_]|\b(kill\w*|blood\w*|dead|died?|death|gun|knife|sex\w*|naked|drunk|murder\w*"
    r"|this story|short story|the reader|user|assistant|chapter)\b",
    re.IGNORECASE,
)


def draw_request(kind: str, rng: random.Random) -> tuple[str, str]:
    """A request, and the words that the answer has to start with."""
    thing, place = rng.choice(THINGS), rng.choice(PLACES)
    if kind == "fables":
        first, second = rng.sample(ANIMALS, 2)
        trait = rng.choice(TRAITS)
        request = f"Write a very short fable about the {trait} {first}, the {second} and the {thing}."
        return request, f"The {first.title()} and the {second.title()}\n\nLong ago,"
    hero = f"{rng.choice(NAMES)} the {rng.choice([*ANIMALS, *['girl', 'boy'] * 10])}"
    plot = f"{hero} {rng.choice(DEEDS)} the {thing} at the {place}"
    return f"Write a very short, simple story for a small child: {plot}.", rng.choice(OPENINGS)


def is_usable(story: str) -> bool:
    words = re.findall(r"[a-z']+", story.lower())
    phrases = list(zip(words, words[1:], words[2:], words[3:], strict=False))
    return (
        len(words) >= 50
        and story.endswith((".", "!", '."', '!"'))
        and story.count('"') % 2 == 0
        and len(set(phrases)) >= 0.96 * len(phrases)
        and not UNWANTED.search(story)
    )


def slot_attention(
    module: Any, query: Any, key: Any, value: Any, mask: Any, **kwargs: Any
) -> tuple[torch.Tensor, None]:
    """One new token per slot. A finished story frees its slot at once, so the batch stays full."""
    keys, values = kwargs["slot_cache"][module.layer_idx]
    at = kwargs["position_ids"][:, 0]
    keys[range(SLOTS), :, at], values[range(SLOTS), :, at] = key[:, :, 0], value[:, :, 0]
    grouped = query.reshape(SLOTS, key.shape[1], -1, query.shape[-1])
    seen = (torch.arange(MAX_TOKENS) <= at[:, None])[:, None, None]
    out = torch.nn.functional.scaled_dot_product_attention(grouped, keys, values, seen)
    return out.reshape(SLOTS, 1, -1, query.shape[-1]), None


@torch.inference_mode()
def sample(kind: str, seed: int) -> Iterator[str]:
    AttentionInterface.register("slots", slot_attention)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(
        MODEL, dtype=torch.float32, attn_implementation="slots"
    )
    config = model.config
    shape = (config.num_hidden_layers, 2, SLOTS, config.num_key_value_heads, MAX_TOKENS)
    cache = torch.zeros(*shape, config.head_dim)
    rng = random.Random(seed)
    torch.manual_seed(seed)

    def start() -> list[int]:
        request, opening = draw_request(kind, rng)
        text = f"<|im_start|>user\n{request}<|im_end|>\n<|im_start|>assistant\n{opening}"
        return list(tokenizer(text).input_ids)

    rows, at = [start() for _ in range(SLOTS)], [0] * SLOTS
    while True:
        logits = model(
            torch.tensor([[row[i]] for row, i in zip(rows, at, strict=True)]),
            position_ids=torch.tensor(at)[:, None],
            use_cache=False,
            slot_cache=cache,
        ).logits[:, 0]
        # The model tends to ramble; a growing bonus on the end token makes it finish.
        logits[:, tokenizer.eos_token_id] += (torch.tensor(at) - 120).clamp(min=0) / 25
        best = logits.topk(20)
        picks = best.indices.gather(1, torch.multinomial((best.values / 0.7).softmax(-1), 1))
        for slot, token in enumerate(picks[:, 0].tolist()):
            at[slot] += 1
            if at[slot] < len(rows[slot]):
                continue
            ended = token == tokenizer.eos_token_id
            if ended:
                yield str(tokenizer.decode(rows[slot])).split("assistant\n", 1)[1].strip()
            if ended or at[slot] == MAX_TOKENS:
                rows[slot], at[slot] = start(), 0
            else:
                rows[slot].append(token)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["stories", "fables"])
    parser.add_argument("size", type=int, help="bytes of text to write")
    parser.add_argument("output")
    args = parser.parse_args()
    written = 0
    with open(args.output, "w", encoding="utf-8") as output:
        for story in filter(is_usable, sample(args.kind, seed=0)):
            print(json.dumps({"text": story}), file=output, flush=True)
            written += len(story)
            if written >= args.size:
                break


if __name__ == "__main__":
    main()
