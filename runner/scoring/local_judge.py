"""Runs a judge's model on this machine, restricted to verdicts, and caches what it says."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar
from weakref import WeakValueDictionary

import runner.system.preload  # noqa: F401
from runner.config.schema import Hardware, Recipe
from runner.data.rows.row import Prompt
from runner.data.schemas.json_schema import answer_schema
from runner.errors import UserError, prefix_errors
from runner.generation.decoding_settings import Sampling
from runner.generation.generator import Generator
from runner.generation.replies import Completion
from runner.generation.row_progress import RowProgress
from runner.model.loader import hardware_for, load_beside, prompted_tokenizer
from runner.runs.cache import Cache, digest_value
from runner.runs.pinning import judge_settings
from runner.scoring.judge_prompt import GRADES, VERDICT_SCHEMA, Verdict, judge_prompt, verdict_in
from runner.scoring.scored_answer import Prediction

_CACHE_KIND = "verdicts"
_ROWS_AT_A_TIME = 128
# A low limit allows larger batches, and is enough for a reason in English. The second limit is
# enough for the longest one, with a token for each byte of its escaped characters.
_TOKEN_LIMITS = (96, 3000)


class LocalJudge:
    """A judge's model, which is loaded when it first meets an answer that the cache lacks."""

    _in_use: ClassVar[WeakValueDictionary[str, "LocalJudge"]] = WeakValueDictionary()

    def __init__(self, entry: dict[str, Any], recipe: Recipe) -> None:
        self._name = entry["model"]
        self._settings = judge_settings(entry)
        device = {"device": recipe.hardware.device}
        own_recipe = recipe.replace(model=self._settings, hardware=Hardware())
        self._hardware = hardware_for(own_recipe, device)
        self._key = [entry["revision"], self._hardware.device, self._hardware.precision]
        with prefix_errors(f"The judge {self._name}"):
            self._tokenizer, _ = prompted_tokenizer(self._settings, None, needs_template=True)

    @classmethod
    def shared(cls, entry: dict[str, Any], recipe: Recipe) -> "LocalJudge":
        """Returns the judge that another metric or reward is already using, or else a new one."""
        name = digest_value([entry["revision"], recipe.hardware.device])
        judge = cls._in_use[name] = cls._in_use.get(name) or cls(entry, recipe)
        return judge

    @cached_property
    def _generator(self) -> Generator:
        with prefix_errors(f"The judge {self._name}"):
            loaded = load_beside(self._settings, self._tokenizer, self._hardware)
        return Generator(loaded, schema=answer_schema(VERDICT_SCHEMA))

    def verdicts(
        self, rubric: str, rows: Sequence[Prediction], cache: Cache, title: str
    ) -> list[Verdict]:
        added_tokens = list(self._tokenizer.get_added_vocab())
        prompts = [judge_prompt(rubric, row, added_tokens) for row in rows]
        keys = [digest_value([self._key, VERDICT_SCHEMA, each.messages]) for each in prompts]
        prompt_of = dict(zip(keys, prompts, strict=True))
        stored = {key: cache.read(_CACHE_KIND, key) for key in prompt_of}
        found = {key: Verdict(*verdict) for key, verdict in stored.items() if verdict}
        progress = RowProgress(title, "judging", len(prompt_of), len(found))
        ids = {key: self._encode(prompt) for key, prompt in prompt_of.items() if key not in found}
        due = sorted(ids, key=lambda key: len(ids[key]))
        for start in range(0, len(due), _ROWS_AT_A_TIME):
            block = due[start : start + _ROWS_AT_A_TIME]
            for limit in _TOKEN_LIMITS:
                left = {key: (prompt_of[key], ids[key]) for key in block if key not in found}
                for key, verdict in self._generate(left, limit).items():
                    found[key] = verdict
                    cache.write(_CACHE_KIND, key, verdict)
            if unfinished := [key for key in block if key not in found]:
                raise UserError(
                    f"{prompt_of[unfinished[0]].source}: the context of the judge {self._name} "
                    "ends before its verdict does. Take a judge with a longer context."
                )
            progress.advance(len(block))
        return [found[key] for key in keys]

    def _encode(self, prompt: Prompt) -> list[int]:
        generator = self._generator
        with prefix_errors(f"{prompt.source}: the judge {self._name} cannot read this row"):
            return generator.encode(prompt)

    def _generate(
        self, prompts: dict[str, tuple[Prompt, list[int]]], limit: int
    ) -> dict[str, Verdict]:
        """Returns the verdicts that end within `limit` tokens, under the keys of their prompts."""
        generator = self._generator
        sampling = Sampling(limit, temperature=0, top_logprobs=len(GRADES))
        sequences = {
            key: generator.new_sequence(ids, sampling, 1) for key, (_, ids) in prompts.items()
        }

        list(generator.finish(list(sequences.values()), sampling))
        verdicts = {}
        for key, sequence in sequences.items():
            reply = generator.reply(*prompts[key], sequence.written)
            logprobs = generator.logprobs(sequence, range(len(sequence.written)))
            if verdict := verdict_in(Completion(reply, logprobs, is_cut_off=False)):
                verdicts[key] = verdict
        return verdicts
