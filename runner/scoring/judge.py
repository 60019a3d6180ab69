"""Has a language model score answers by a rubric, on this machine or behind an endpoint."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from runner.config.schema import Recipe
from runner.data.schemas.json_schema import answer_schema
from runner.endpoints.connection import CallFailed
from runner.endpoints.endpoint_model import EndpointModel
from runner.generation.decoding_settings import Sampling
from runner.generation.replies import Completion
from runner.runs.cache import cache_of
from runner.scoring.judge_prompt import GRADES, VERDICT_SCHEMA, Verdict, judge_prompt, verdict_in
from runner.scoring.scored_answer import Prediction

if TYPE_CHECKING:
    from runner.scoring.local_judge import LocalJudge

# This leaves room for a model that reasons before it answers.
_TOKENS_AT_AN_ENDPOINT = 2048


def _require_verdict(completion: Completion) -> None:
    if not verdict_in(completion):
        raise CallFailed(f"the judge's reply {completion.reply.content!r:.80} is no verdict")


class Judge:
    """The judge of one entry of a recipe's metrics or rewards. It keeps a local model loaded."""

    def __init__(self, entry: dict[str, Any]) -> None:
        self._entry = entry
        self._local: LocalJudge | None = None

    def verdicts(self, rows: Sequence[Prediction], recipe: Recipe, title: str) -> list[Verdict]:
        """Returns a verdict on each answer, or raises an error that names a row without one.

        The recipe gives the cache, and the device for a local judge. `title` labels the progress.
        """
        entry = self._entry
        if "endpoint" not in entry:
            from runner.scoring.local_judge import LocalJudge

            self._local = LocalJudge.shared(entry, recipe)
            return self._local.verdicts(entry["rubric"], rows, cache_of(recipe), title)
        schema = answer_schema(VERDICT_SCHEMA)
        model = EndpointModel(entry["endpoint"], entry["model"], cache_of(recipe), schema=schema)
        prompts = [judge_prompt(entry["rubric"], row) for row in rows]
        sampling = Sampling(_TOKENS_AT_AN_ENDPOINT, temperature=0, top_logprobs=len(GRADES))
        completions = model.completions(prompts, sampling, title, _require_verdict)
        return list(filter(None, map(verdict_in, completions)))
