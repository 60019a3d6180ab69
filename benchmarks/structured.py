"""Measures what `data.schema` costs for each generated token, and how many answers are valid.

    python benchmarks/structured.py PROMPTS SCHEMA

PROMPTS is a file as `generate --file` takes it, and SCHEMA is a file as `data.schema` takes it.
Restricted answers differ in length from free ones, and a batch gets faster as its rows end. So the
free run is made to write as many tokens for each prompt as the restricted run did.
"""

import argparse
import json
import statistics
import time
from functools import partial
from pathlib import Path

import jsonschema
import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from runner.config.schema import Data, Hardware
from runner.data.rows.prompts import read_prompt_rows
from runner.data.schemas.training_answers import given_schema
from runner.generation.decoder import Decoder
from runner.generation.decoding_settings import Sampling
from runner.generation.generator import Generator
from runner.generation.sampling import SequenceState, sample_next_tokens
from runner.model import runtime
from runner.model.loader import LoadedModel


def restricted(generator, batches, sampling):
    return [answer for batch in batches for answer in generator.tokens(batch, sampling)]


def free(decoder, batches, lengths, sampling):
    limits = iter(lengths)
    for batch in batches:
        sequences = [SequenceState(ids, next(limits), np.random.default_rng(0)) for ids in batch]
        list(decoder.run(sequences, partial(sample_next_tokens, sampling=sampling, stops=())))


def timed(function, *arguments):
    start = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start, result


def is_valid(text, schema):
    try:
        return jsonschema.Draft202012Validator(schema).is_valid(json.loads(text))
    except ValueError:
        return False


def compare(title, generator, decoder, prompts, batch_size, options):
    ids = list(map(generator.encode, prompts))
    batches = [ids[start : start + batch_size] for start in range(0, len(ids), batch_size)]
    sampling = Sampling(options.max_new_tokens, temperature=0)
    with_schema, without = [], []
    for _ in range(options.repeats):  # The runs alternate, so that a slow spell hits both.
        seconds, answers = timed(restricted, generator, batches, sampling)
        with_schema.append(seconds)
        without.append(timed(free, decoder, batches, map(len, answers), sampling)[0])
    tokens = sum(map(len, answers))
    slow, fast = (1000 * statistics.median(each) / tokens for each in (with_schema, without))
    replies = zip(prompts, ids, answers, strict=True)
    finished = [generator.reply(*each).content for each in replies if generator.ended(each[2])]
    valid = sum(is_valid(text, generator.schema.content) for text in finished)
    print(
        f"{title}: {tokens:,} tokens, {slow:.2f} ms each with the schema and {fast:.2f} without, "
        f"a ratio of {slow / fast:.3f}. {len(finished)} of {len(prompts)} answers finished, and "
        f"{valid} of those are valid."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompts", type=Path)
    parser.add_argument("schema")
    parser.add_argument("--column", help="the field that holds the prompt")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--batched", type=int, default=64, help="prompts to answer in one batch")
    parser.add_argument("--single", type=int, default=4, help="prompts to answer one at a time")
    parser.add_argument("--max-new-tokens", type=int, default=96)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()

    columns = {"prompt": options.column} if options.column else {}
    rows = read_prompt_rows(options.prompts, columns, [], bool(columns))
    prompts = [prompt for _, prompt in rows if prompt]
    schema = given_schema(Data(train=str(options.prompts), schema=options.schema))
    hardware = Hardware(device="cuda" if torch.cuda.is_available() else "cpu", precision="fp32")
    with runtime.configured(hardware):
        model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
        tokenizer = AutoTokenizer.from_pretrained(options.model)
        loaded = LoadedModel(model.to(hardware.device).eval(), tokenizer, hardware, True)
        decoder = Decoder(loaded.model, hardware)
        generator = Generator(loaded, decoder=decoder, schema=schema)
        first = [[generator.encode(prompts[0])]]
        free(decoder, first, [2], Sampling(temperature=0))
        seconds, _ = timed(restricted, generator, first, Sampling(1))
        print(f"The first token under the schema, with all preparation, took {seconds:.2f} s.")
        compare("Batched", generator, decoder, prompts[: options.batched], options.batched, options)
        compare("Single", generator, decoder, prompts[: options.single], 1, options)


if __name__ == "__main__":
    main()
