"""Scores a model that is no run, here or behind an endpoint, on held-out sets."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from runner.config.schema import Hardware, Recipe
from runner.data.schemas.answer_json import split_off_reasoning
from runner.distributed.rank_launcher import with_sharding_ranks
from runner.endpoints.connection import CallFailed
from runner.endpoints.endpoint_model import EndpointModel
from runner.generation.answer_cache import AnswerCache
from runner.generation.decoding_settings import Sampling
from runner.runs.cache import cache_of
from runner.runs.prompted_model import PromptedModel
from runner.scoring.answer_scores import prediction_for, score_predictions, with_labels_spelt_alike
from runner.scoring.held_out_set import HeldOutSet
from runner.scoring.scored_answer import Prediction
from runner.scoring.scored_model import Scored
from runner.system.console import count, log


@dataclass(frozen=True)
class PromptedRequest:
    """One model to evaluate that is no run, with the rows and hardware to evaluate it with."""

    model: PromptedModel
    sets: list[HeldOutSet]
    hardware: dict[str, Any]
    """The values that the command-line overrides give to keys under `hardware`."""

    @property
    def recipe(self) -> Recipe:
        return self.model.recipe

    def title(self, held_out: HeldOutSet) -> str:
        return self.model.name if held_out.is_main else f"{self.model.name}, {held_out.name}"

    def score(self, wants_predictions: bool) -> Scored:
        """Scores the model. `wants_predictions` has it answer the main set even without metrics."""
        if self.model.endpoint:
            return self._score_at_endpoint(wants_predictions)
        import runner.system.preload  # noqa: F401
        from runner.model.loader import hardware_for

        hardware = hardware_for(self.recipe, self.hardware)
        return with_sharding_ranks(partial(self._score_here, hardware, wants_predictions), hardware)

    def _score_here(self, hardware: Hardware, wants_predictions: bool) -> Scored:
        from runner.model import runtime
        from runner.model.loader import load_prompted
        from runner.scoring.scorer import Scorer

        scored = Scored()
        loaded = load_prompted(self.model, hardware)
        folder = cache_of(self.recipe).folder_of("answers")
        with runtime.configured(hardware):
            for held_out in self.sets:
                scorer = Scorer(self.recipe, replace(held_out, forecasts=False), loaded)
                # A loss is taken without the shots, so it would describe another baseline.
                has_loss = not (self.model.shots or scorer.objective.needs_reference)
                if has_loss and held_out.loss_names:
                    scorer.warn_about_rows()
                    scored.add_losses(scorer)
                scores = scorer.score(
                    held_out.score_names,
                    wants_predictions=wants_predictions and held_out.is_main,
                    answer_cache=AnswerCache(self.title(held_out), folder, loaded.stamp),
                )
                scored.add_answers(held_out, scores)
        return scored

    def _score_at_endpoint(self, wants_predictions: bool) -> Scored:
        scored = Scored()
        for held_out in self.sets:
            if held_out.metrics or (wants_predictions and held_out.is_main):
                predictions = self._predictions_at_endpoint(held_out)
                scores = score_predictions(self.recipe, held_out, predictions, held_out.metrics)
                scored.add_answers(held_out, scores)
        return scored

    def _predictions_at_endpoint(self, held_out: HeldOutSet) -> list[Prediction]:
        recipe, model, title = self.recipe, self.model, self.title(held_out)
        remote = EndpointModel(
            str(model.endpoint),
            model.name,
            cache_of(recipe),
            held_out.choices,
            held_out.scan.schema,
        )
        questions = held_out.questions
        prompts = [
            question.prompt.with_defaults(recipe.data.system, None).after(model.shots)
            for question in questions
        ]
        limit = recipe.longest_answer or _token_limit(held_out)
        completions = remote.completions(prompts, Sampling(limit, temperature=0), title)
        if cut_off := sum(completion.is_cut_off for completion in completions):
            log.info(f"{title}: {count(cut_off, 'answer')} cut off at data.max_new_tokens={limit}.")
        outside = 0
        predictions = []
        for question, completion in zip(questions, completions, strict=True):
            try:
                remote.require_restricted(completion)
            except CallFailed:
                outside += 1
            reference = split_off_reasoning(question.answer["content"])[1]
            predictions.append(prediction_for(question, reference, completion.reply))
        if outside:
            key = "data.choices" if held_out.choices else "data.schema"
            log.warning(f"{title}: {count(outside, 'answer')} outside {key}, scored as given.")
        return predictions if held_out.choices else with_labels_spelt_alike(predictions)


def _token_limit(held_out: HeldOutSet) -> int:
    """Returns room for the longest reference answer, without knowing the endpoint's tokenizer.

    It is a power of two, so that further rows seldom change it and with it the cached requests.
    """
    longest = max(len(str(question.answer).encode()) for question in held_out.questions)
    return max(Sampling.max_new_tokens, 1 << (longest // 2).bit_length())
