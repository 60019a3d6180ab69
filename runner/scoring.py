"""Scores runs and their bases on any data, with the labels and the loss of training."""

import math
from collections.abc import Iterator
from typing import Any

import runner.preload  # noqa: F401
from runner.config.schema import Recipe
from runner.data.prepare import tokenize_data, warn_about_rows
from runner.data.rendering import Unrenderable
from runner.data.rows import Prompt
from runner.data.scan import Scan
from runner.data.templates import set_template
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


def _calls(tool_calls: list[dict[str, Any]]) -> list[Any]:
    return [(call["function"]["name"], call["function"].get("arguments")) for call in tool_calls]


def _exact_match(loaded: LoadedModel, scan: Scan, held_out: bool) -> float:
    """The share of last answers that greedy decoding gives, reasoning and outer space aside."""
    generator, hits = Generator(loaded.model, loaded.tokenizer, chat=True), []
    assert generator.format
    for _, row, side in scan.rows():
        if row.messages and side == held_out:
            *asked, answer = row.messages[: row.answers[-1] + 1]
            prompt = Prompt(asked, row.tools)
            reasoning, content = generator.format.split_reasoning(answer)
            try:
                ideal = generator.ideal_text(prompt, answer)
                # With room for reasoning that runs longer than the row's own.
                length = len(loaded.tokenizer(ideal + 3 * reasoning).input_ids) + _SLACK_TOKENS
                reply = generator.answer(prompt, Sampling(length, temperature=0))
            except (UserError, Unrenderable):
                hits.append(False)  # The prompt is too long for the model, or its template refuses.
                continue
            same_calls = _calls(reply.tool_calls) == _calls(answer.get("tool_calls", []))
            same_parts = same_calls and reply.content.strip() == content.strip()
            hits.append(same_parts or reply.text.strip() == ideal.strip())
    return sum(hits) / len(hits)


def _score(loaded: LoadedModel, recipe: Recipe, scan: Scan, exact_match: bool) -> dict[str, Any]:
    model, tokenizer, hardware = loaded.model, loaded.tokenizer, loaded.hardware
    template = None
    if scan.has_conversations:
        template = set_template(tokenizer, recipe.data, keep_own=loaded.chat)
    max_length = base.max_length_for(recipe, model.config)
    data = tokenize_data(scan, tokenizer, template, max_length, cache_of(recipe))
    held_out = scan.held_out_hash is not None
    rows = data.eval if held_out else data.train
    warn_about_rows(data, scan, tokenizer)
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
