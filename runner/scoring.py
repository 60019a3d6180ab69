"""Scores runs and their bases on any data, with the labels and the loss of training."""

import math
from collections.abc import Iterator
from typing import Any

import runner.preload  # noqa: F401
from runner.config.inputs import template_setting
from runner.config.schema import Recipe
from runner.data.prepare import tokenize_data, warn_about_rows
from runner.data.scan import Scan
from runner.data.templates import choose_template
from runner.errors import UserError
from runner.evaluation.generation import Generator, Sampling
from runner.evaluation.metrics import LOSS, scores_of, target_bytes
from runner.model import base, runtime
from runner.model.loading import LoadedModel, load_base, load_trained
from runner.runs.cache import cache_of
from runner.runs.folder import Run
from runner.training.padding import padding_reason
from runner.training.step import Step

_TOKENS_PER_PASS = 2048
_SLACK_TOKENS = 16


def _exact_match(loaded: LoadedModel, scan: Scan, held_out: bool) -> float:
    """The share of last answers that greedy decoding gives, white space around them aside."""
    generator = Generator(loaded.model, loaded.tokenizer, chat=True)
    hits = []
    for _, row, side in scan.rows():
        if row.messages and side == held_out:
            *asked, answer = row.messages
            length = len(loaded.tokenizer(answer["content"]).input_ids) + _SLACK_TOKENS
            try:
                given = generator.answer(asked, Sampling(length, temperature=0))
            except UserError:
                given = None  # The prompt is longer than the model's context.
            hits.append(given is not None and given.strip() == answer["content"].strip())
    return sum(hits) / len(hits)


def _score(loaded: LoadedModel, recipe: Recipe, scan: Scan, exact_match: bool) -> dict[str, Any]:
    model, tokenizer, hardware = loaded.model, loaded.tokenizer, loaded.hardware
    template = None
    if scan.has_conversations:
        setting = "auto" if loaded.chat else template_setting(recipe.data)
        template, tokenizer.chat_template = choose_template(tokenizer, setting)
    max_length = base.max_length_for(recipe, model.config)
    data = tokenize_data(scan, tokenizer, template, max_length, cache_of(recipe))
    held_out = scan.held_out_hash is not None
    rows = data.eval if held_out else data.train
    warn_about_rows(data, scan)
    with runtime.configured(hardware):
        padded = padding_reason(model, hardware, max_length) is not None
        step = Step(model, hardware, _TOKENS_PER_PASS, padded)
        scores = scores_of(step.held_out(rows.groups(), target_bytes(rows.groups(), tokenizer)))
        step.release()
        matches = {"exact_match": _exact_match(loaded, scan, held_out)} if exact_match else {}
    perplexity = math.exp(min(scores[LOSS.name], 700))
    return {"examples": len(rows), **scores, "perplexity": perplexity, **matches}


def evaluate(cases: list[tuple[Run, Recipe, Scan]], exact_match: bool) -> Iterator[dict[str, Any]]:
    """A base that several runs share is scored once."""
    seen = set()
    for run, recipe, scan in cases:
        if exact_match and not scan.has_conversations:
            raise UserError("--exact-match needs questions and answers; this data is plain text.")
        key = recipe.model.model_dump_json() + recipe.data.model_dump_json()
        if recipe.model.source and key not in seen:
            seen.add(key)
            scores = _score(load_base(run), recipe, scan, exact_match)
            yield {"kind": "base", "id": None, "name": recipe.model.source[0], **scores}
        scores = _score(load_trained(run), recipe, scan, exact_match)
        yield {"kind": "run", "id": run.id, "name": recipe.name, **scores}
