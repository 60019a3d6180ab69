"""Decides how often a run is evaluated, from its rows and steps and never from the clock."""

import math
from dataclasses import dataclass

from runner.config.scores import LOG_PROB_METRICS, ScoreName
from runner.model.plan import RunPlan
from runner.scoring.sets import held_out_sets
from runner.training.trainer_state import Progress

_FEWEST_STEPS = 100
_MOST_EVALUATIONS_IN_AN_EPOCH = 10
_FEWEST_EVALUATIONS_THAT_STEER = 5
_SHARE_OF_TRAINING = 0.1
# What scoring a row costs, compared with training on it. A loss needs no backward pass, and an
# answer is generated one token at a time.
_LOSS_COST = 0.5
_ANSWER_COST = 2.0


@dataclass(frozen=True)
class EvaluationSchedule:
    """When a run is evaluated, and roughly what that costs in units of one training step."""

    planned_steps: int
    every: int
    cost: float
    """The cost of one evaluation during training."""
    final_cost: float
    """The cost of scoring the `metrics` and `data.also_eval` after training."""

    def seconds_left(self, progress: Progress) -> float:
        """Estimates the time for the steps and the scoring that follow the latest step."""
        step_seconds = progress.training_seconds / progress.steps
        evaluation_seconds = progress.evaluation_seconds or self.cost * step_seconds
        # The latest step's own evaluation is still to come, and so is the one at the end.
        evaluations = (
            (self.planned_steps - 1) // self.every - (progress.steps - 1) // self.every + 1
        )
        steps = self.planned_steps - progress.steps + self.final_cost
        return steps * step_seconds + evaluations * evaluation_seconds


def _costs_in_rows(plan: RunPlan) -> tuple[float, float]:
    """Returns how many training rows cost as much as one evaluation, and as the final scores."""
    recipe, data = plan.recipe, plan.data
    main_rows = data.eval.lengths().sum() / data.train.lengths().sum() * len(data.train)
    during = _LOSS_COST * main_rows
    if not (recipe.scorers or recipe.data.also_eval):
        return during, 0
    best_by = ScoreName.parse(recipe.train.best_by)
    final = 0.0
    for held_out in held_out_sets(recipe):
        rows = main_rows if held_out.is_main else len(held_out.order)
        losses = 0 if held_out.is_main else _LOSS_COST * rows
        # GRPO's training steps generate too, and several answers for each row.
        answers = (_LOSS_COST if recipe.rewards else _ANSWER_COST) * rows
        final += losses + (answers if held_out.score_names else 0)
        if held_out.name == best_by.held_out_set:
            during += losses if best_by.metric in LOG_PROB_METRICS else answers
    models = 2 if recipe.model.source else 1
    return during, models * final


def evaluation_schedule(plan: RunPlan) -> EvaluationSchedule:
    """Returns the run's schedule, with `train.eval_every=auto` turned into a number of steps."""
    train = plan.recipe.train
    steps = plan.batches.steps
    cost, final_cost = (rows / train.batch_size for rows in _costs_in_rows(plan))
    if train.eval_every != "auto":
        return EvaluationSchedule(steps, train.eval_every, cost, final_cost)
    epoch = min(steps, plan.batches.steps_per_epoch)
    every = max(cost / _SHARE_OF_TRAINING, epoch / _MOST_EVALUATIONS_IN_AN_EPOCH)
    if train.keep_best or train.patience:  # These need evaluations to choose from.
        every = min(every, steps / _FEWEST_EVALUATIONS_THAT_STEER)
    rounded = _FEWEST_STEPS * max(1, math.ceil(every / _FEWEST_STEPS))
    return EvaluationSchedule(steps, rounded, cost, final_cost)
