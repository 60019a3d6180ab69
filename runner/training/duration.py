"""Estimates how long each part of a planned run takes on a GPU, at a fast or a slow pace."""

import math
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

import numpy as np

from runner.config.cards import Card
from runner.config.objective_settings import Grpo
from runner.config.scores import LOG_PROB_METRICS, ScoreName
from runner.data.batches import share_prefixes
from runner.data.store import StoredRows
from runner.distributed.ranks import rank_count
from runner.engine.objectives import objective_of
from runner.generation.decoder import CACHE_SHARE_OF_FREE_MEMORY, MOST_ROWS
from runner.model.compile_choice import reason_not_to_compile
from runner.model.memory import MemoryEstimate
from runner.model.plan import RunPlan
from runner.model.roofline import Pace, Roofline
from runner.model.runtime import DTYPES
from runner.model.traits import has_dropout
from runner.scoring.held_out_set import HeldOutSet
from runner.scoring.sets import check_sets
from runner.training.evaluation_schedule import evaluation_schedule

_STEPS_SAMPLED = 50
_ROWS_SAMPLED = 256
_SCORED_TOKENS_PER_PASS = 4096
# The optimizer's step and the clipping read and write about this many bytes for each parameter.
_UPDATE_BYTES = 44


@dataclass(frozen=True)
class _Answers:
    """The lengths, in tokens, of a set's prompts and of the answers that are generated to them."""

    prompt: float
    mean: float
    longest: float


@dataclass(frozen=True)
class RunDuration:
    """The seconds that a run takes from its first step, if nothing of it is stored yet."""

    plan: RunPlan
    card: Card
    pace: Pace

    @cached_property
    def parts(self) -> dict[str, float]:
        """The seconds of each part of the run that takes any time."""
        steps = self.plan.batches.steps
        evaluations = 1 + math.ceil(steps / evaluation_schedule(self.plan).every)
        saves = math.ceil(steps / self.plan.recipe.train.save_every)
        parts = {
            "loading": self._loading,
            "compiling": self.pace.pick(20, 180) if self._roofline.is_compiled else 0,
            "reference": self._reference(),
            "sampling": steps * self._sampling_of_step(),
            "training": steps * self._training_of_step,
            "evaluating": evaluations * self._evaluation(),
            "saving": (saves + 1) * self._memory.checkpoint_bytes / self._disk_speed,
            # The base is read, and the merged model is written and read back.
            "merging": 3 * self._memory.merged_bytes / self._disk_speed,
            "scoring": self._final_scores(),
        }
        return {name: seconds for name, seconds in parts.items() if seconds}

    @property
    def tokens_per_second(self) -> float:
        """The tokens that all devices train on in a second of the training steps."""
        objective = self.plan.recipe.objective
        lengths = self.plan.data.train.lengths().sum(1)
        if isinstance(objective, Grpo):
            lengths = objective.samples * (lengths + self._sampled_tokens)
        steps = self._sampled_steps
        tokens = fmean(int(lengths[self.plan.batches.rows(step)].sum()) for step in steps)
        return tokens / self._training_of_step

    @cached_property
    def _roofline(self) -> Roofline:
        return Roofline(self.plan, self.card, self.pace, not reason_not_to_compile(self.plan))

    @cached_property
    def _memory(self) -> MemoryEstimate:
        return MemoryEstimate(self.plan)

    @property
    def _ranks(self) -> int:
        return rank_count(self.plan.recipe.hardware)

    @property
    def _disk_speed(self) -> float:
        return self.pace.pick(2e9, 0.2e9)

    @property
    def _loading(self) -> float:
        """The time to import the libraries and to read a base that is stored in 16 bits."""
        return self.pace.pick(8, 40) + 2 * self.plan.base_parameters / self._disk_speed

    @property
    def _sampled_steps(self) -> range:
        steps = min(self.plan.batches.steps, self.plan.batches.steps_per_epoch)
        return range(0, steps, math.ceil(steps / _STEPS_SAMPLED))

    @property
    def _sampled_tokens(self) -> int:
        """The mean length of GRPO's answers, which is not known before they are sampled."""
        limit = getattr(self.plan.recipe.objective, "max_new_tokens", 0)
        return math.ceil(limit * self.pace.pick(0.1, 1))

    @cached_property
    def _trained_share(self) -> float:
        lengths = self.plan.data.train.lengths()
        if self._sampled_tokens:
            return self._sampled_tokens / (self._sampled_tokens + float(lengths.mean()))
        return self.plan.data.trained_tokens / int(lengths.sum())

    def _computed_share(self) -> float:
        """Returns the share of a step's tokens that is left if shared prefixes are computed once.

        The slow pace counts on no sharing, as a step's rows may be in different micro-batches.
        """
        plan = self.plan
        objective = plan.recipe.objective
        has_noise = objective.kind == "sft" and has_dropout(plan.skeleton)
        has_noise |= bool(plan.recipe.train.neftune_alpha)
        if plan.padded_because or has_noise or not self.pace.is_fast:
            return 1
        groups = plan.data.train.groups(plan.batches.rows(0)[:_ROWS_SAMPLED])
        computed, _ = share_prefixes([row.own_ids for group in groups for row in group.rows])
        if isinstance(objective, Grpo):
            of_prompts = (1 - self._trained_share) * computed.mean() / objective.samples
            return self._trained_share + float(of_prompts)
        return float(computed.mean())

    @cached_property
    def _micro_batches(self) -> list[list[list[int]]]:
        """The row lengths in the micro-batches of some steps, on the rank with the longest row."""
        new_tokens = self._sampled_tokens
        return [self._memory.micro_batches(step, new_tokens) for step in self._sampled_steps]

    @cached_property
    def _training_of_step(self) -> float:
        computed = self._computed_share()
        passes = fmean(
            sum(self._training_pass(rows, computed) for rows in step)
            for step in self._micro_batches
        )
        parameters = self.plan.trainable_parameters
        # In a ring, each rank sends nearly all its float32 gradients twice.
        sent = 2 * 4 * parameters * (self._ranks - 1) / self._ranks
        if self._has_sharded_gradients:  # Those were reduced in each micro-batch.
            parameters, sent = parameters // self._ranks, 0
        update = _UPDATE_BYTES * parameters / self._roofline.bandwidth
        return passes + update + sent / self._link_speed + self.pace.pick(0.003, 0.03)

    @property
    def _has_sharded_gradients(self) -> bool:
        return self._memory.shards > 1 and self.plan.recipe.adapter.kind == "none"

    def _exchange(self, bytes_per_parameter: int) -> float:
        """Returns the time for a rank to receive the other ranks' parts of a sharded model."""
        shards = self._memory.shards
        size = bytes_per_parameter * self.plan.base_parameters * (shards - 1) / shards
        return size / self._link_speed

    @property
    def _gathering(self) -> float:
        """The time to gather a sharded model's weights for one pass, or 0 without sharding."""
        return self._exchange(DTYPES[self.plan.recipe.hardware.precision].itemsize)

    def _training_pass(self, rows: list[int], computed: float) -> float:
        """At the fast pace, a sharded model's communication overlaps with its computing."""
        computing = self._roofline.training(rows, self._trained_share, computed)
        exchanging = 2 * self._gathering + self._exchange(4 if self._has_sharded_gradients else 0)
        return self.pace.pick(max(computing, exchanging), computing + exchanging)

    def _forward(self, rows: list[int], trained_share: float) -> float:
        return self._roofline.forward(rows, trained_share) + self._gathering

    @property
    def _link_speed(self) -> float:
        if self.plan.recipe.hardware.nodes > 1:
            return self.pace.pick(40e9, 1e9)
        return self.pace.pick(300e9, 20e9) if self.card.has_nvlink else self.pace.pick(12e9, 3e9)

    def _reference(self) -> float:
        """DPO scores each row once with the reference model, and GRPO each sampled answer."""
        plan = self.plan
        if not objective_of(plan.recipe).needs_reference:
            return 0
        if isinstance(plan.recipe.objective, Grpo):
            return plan.batches.steps * fmean(
                sum(self._forward(rows, self._trained_share) for rows in step)
                for step in self._micro_batches
            )
        used = min(len(plan.data.train), plan.batches.steps * plan.recipe.train.batch_size)
        return self._losses(plan.data.train, (used + len(plan.data.eval)) / self._ranks)

    def _losses(self, like: StoredRows, rows: float) -> float:
        """Returns the time for one device to score this many rows of the lengths in `like`."""
        lengths = like.lengths()
        sample = lengths[:: math.ceil(len(lengths) / _ROWS_SAMPLED)]
        per_pass = max(1, int(_SCORED_TOKENS_PER_PASS / sample.sum(1).mean()))
        passes = np.array_split(sample, math.ceil(len(sample) / per_pass))
        seconds = sum(
            self._forward(each.flatten().tolist(), self._trained_share) for each in passes
        )
        return seconds * rows / len(sample)

    def _generation(self, rows: int, answers: _Answers) -> float:
        """Returns the time for one device to answer this many prompts, in batches that fit."""
        free = self.card.memory - min(self._memory.fixed_bytes(), 0.9 * self.card.memory)
        row_bytes = (answers.prompt + answers.longest) * self._roofline.cache_bytes_per_token
        room = int(CACHE_SHARE_OF_FREE_MEMORY * free / max(row_bytes, 1))
        batches = math.ceil(rows / max(1, min(MOST_ROWS["cuda"], room)))
        # A batch runs until its longest answer ends, but the other rows leave it earlier.
        active = math.ceil(rows / batches * answers.mean / answers.longest)
        token = self._roofline.next_tokens(active, answers.prompt + answers.mean / 2)
        return batches * answers.longest * (token + self._gathering)

    def _prompts(self, rows: int, length: float) -> float:
        """Returns the time for one device to read this many different prompts."""
        per_pass = max(1, min(rows, int(_SCORED_TOKENS_PER_PASS / max(length, 1))))
        return rows / per_pass * self._forward([math.ceil(length)] * per_pass, 0)

    def _sampled_answers(self, prompts: StoredRows) -> _Answers:
        limit = getattr(self.plan.recipe.objective, "max_new_tokens", 0)
        longest = math.ceil(limit * self.pace.pick(0.25, 1))
        return _Answers(float(prompts.lengths().mean()), self._sampled_tokens, longest)

    def _sampling_of_step(self) -> float:
        recipe = self.plan.recipe
        if not isinstance(recipe.objective, Grpo):
            return 0
        prompts = min(recipe.train.batch_size, len(self.plan.data.train)) / self._ranks
        answers = self._sampled_answers(self.plan.data.train)
        generating = self._generation(math.ceil(prompts * recipe.objective.samples), answers)
        return self._prompts(math.ceil(prompts), answers.prompt) + generating

    @property
    def _typical_rows(self) -> StoredRows:
        """The rows whose lengths stand for those of every held-out set."""
        return self.plan.data.eval if len(self.plan.data.eval) else self.plan.data.train

    @cached_property
    def _held_out_answers(self) -> _Answers:
        """At the fast pace, answers are as long as the references. At the slow one, none ends."""
        rows = self._typical_rows
        if self._sampled_tokens:
            return self._sampled_answers(rows)
        sample = [
            rows[index] for index in range(0, len(rows), math.ceil(len(rows) / _ROWS_SAMPLED))
        ]
        lengths = [max(1, len(row.targets)) for row in sample]
        prompt = fmean(map(len, sample)) - fmean(lengths)
        limit = self.plan.recipe.longest_answer or 1.5 * max(lengths) + 16
        if self.pace.is_fast:
            return _Answers(prompt, min(fmean(lengths), limit), min(max(lengths), limit))
        return _Answers(prompt, limit, limit)

    def _answering(self, held_out: HeldOutSet, ranks: int) -> float:
        rows = math.ceil(len(held_out.order) / ranks)
        if not (rows and held_out.metrics):
            return 0
        answers = self._held_out_answers
        return self._prompts(rows, answers.prompt) + self._generation(rows, answers)

    @cached_property
    def _sets(self) -> list[HeldOutSet]:
        return check_sets(self.plan.recipe, import_functions=False)

    def _evaluation(self) -> float:
        """Returns the time of one evaluation during training, in which all ranks take part."""
        recipe, rows = self.plan.recipe, self.plan.data.eval
        seconds = 0.0
        if len(rows) and not recipe.rewards:
            seconds += self._losses(rows, len(rows) / self._ranks)
        best_by = ScoreName.parse(recipe.best_by)
        for held_out in self._sets:
            is_steering = held_out.name == best_by.held_out_set
            if is_steering and best_by.metric in LOG_PROB_METRICS:
                if not held_out.is_main:
                    seconds += self._losses(self._typical_rows, len(held_out.order) / self._ranks)
            elif is_steering or (held_out.is_main and recipe.rewards):
                seconds += self._answering(held_out, self._ranks)
        if recipe.samples.prompts:
            limit = recipe.samples.max_new_tokens
            answers = _Answers(0, limit, limit)
            generating = self._generation(len(recipe.samples.prompts), answers)
            seconds += self.pace.pick(0.25, 1) * generating
        return seconds

    def _final_scores(self) -> float:
        """After training, one device loads and scores the trained model, and then its base."""
        seconds = 0.0
        for held_out in self._sets:
            seconds += self._answering(held_out, ranks=1)
            if not held_out.is_main and held_out.loss_names:
                seconds += self._losses(self._typical_rows, len(held_out.order))
        if not seconds:
            return 0
        models = 2 if self.plan.recipe.model.source else 1
        return models * (seconds + 2 * self.plan.base_parameters / self._disk_speed)
