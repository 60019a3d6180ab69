"""Computes a model's gradients, log-probabilities and generations on any number of ranks.

The rows of a step are divided between the ranks, and each rank divides its share into micro-batches
that fit in memory. The loss and the gradients are the same however the rows are divided.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from typing import Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from runner.config.schema import Hardware
from runner.data import batches
from runner.data.store import Group
from runner.distributed.ranks import ProcessGroup
from runner.distributed.tensors import Tensors, is_split, whole
from runner.engine.backward import Backward, BackwardPass, rows_of
from runner.engine.compiler import Compiler
from runner.engine.forward import ForwardPass
from runner.engine.head import ChunkedHead
from runner.engine.objectives import CrossEntropy, Objective
from runner.engine.shared_decoder import SharedDecoder
from runner.errors import RunFailed
from runner.model import packing, runtime
from runner.model.plan import trainable
from runner.model.shards import shards_of
from runner.model.traits import CausalLM
from runner.model.vision import vision_of
from runner.model.weights import Weights, set_weights
from runner.runs.cache import digest_value
from runner.system.console import log

T = TypeVar("T")
SCORED_GROUPS_AT_A_TIME = 256
_TOKEN_FIGURES = ("mean_token_accuracy", "entropy")


@dataclass
class StepResult:
    """The loss, logged values and gradient norm of one optimizer step, taken over all ranks."""

    sums: dict[str, float] = field(default_factory=dict)
    """The loss and the objective's other logged values, each summed over the step's examples."""
    weight: float = 0
    """The divisor that turns `sums` into means: under cross-entropy, the trained tokens' count."""
    gradient_norm: float = 0
    token_figures: dict[str, float] = field(default_factory=dict)
    """The step's `mean_token_accuracy` and `entropy`, if the engine was asked to measure them."""

    @property
    def loss(self) -> float:
        return self.sums["loss"] / self.weight


def _longest_part(groups: Iterable[Group]) -> int:
    """Returns the most tokens that have to stay in one micro-batch."""
    return max((len(part) for group in groups for part in group.parts(1)), default=0)


def _run_each(run: Callable[[int, list[Group]], T], micro_batches: list[list[Group]]) -> list[T]:
    return [run(index, batch) for index, batch in enumerate(micro_batches)]


def _total(values: list[Tensor | float]) -> float:
    """Adds up the micro-batches' values on the host, and waits for the device only once."""
    tensors = [value.detach().float() for value in values if isinstance(value, Tensor)]
    numbers = [value for value in values if not isinstance(value, Tensor)]
    return sum(numbers + (torch.stack(tensors).tolist() if tensors else []))


class Engine:
    """Runs the model for all training and scoring: gradients, log-probabilities and generation.

    Every rank must call the same public methods in the same order and with the same arguments. Each
    method divides the work between the ranks, and returns the whole result on every rank.
    """

    def __init__(
        self,
        model: CausalLM,
        hardware: Hardware,
        tokens_per_pass: int,
        padded: bool = False,
        *,
        objective: Objective | None = None,
        seed: int = 0,
        neftune_alpha: float = 0,
        measures_tokens: bool = False,
        not_compiled_because: str | None = "it was not asked for",
        group: ProcessGroup | None = None,
    ) -> None:
        # PEFT's wrapper starts in training mode around a base in eval mode, which would hide that.
        self.model = model.eval()
        self.hardware = hardware
        self.tokens_per_pass = tokens_per_pass
        """The most tokens in one micro-batch. It is halved when the device runs out of memory."""
        self.padded = padded
        self.objective = objective or CrossEntropy()
        self.group = group or ProcessGroup.current()
        self._seed = seed
        # Unsloth's own loss computes no logits to measure.
        self._measures_tokens = measures_tokens and hardware.backend != "unsloth"
        self._forward = ForwardPass(model, hardware, padded, neftune_alpha)
        self._head = ChunkedHead(model, hardware, states_are_logits=padded)
        self.compiler = Compiler(model, self._head, hardware, not_compiled_because)
        """Compiles the steps of training. Scoring and generation always run the plain model."""
        self._trained = trainable(model)
        self._shards = shards_of(model)
        self.is_sharded = bool(self._shards)
        self._backward = BackwardPass(
            model,
            self._forward,
            self._head,
            self.objective,
            padded=padded,
            measures_tokens=self._measures_tokens,
            ranks=self.group.size,
        )
        self._preparation: ExitStack | None = None
        self._between_batches: Callable[[], None] = lambda: None

    def gradients(self, groups: Sequence[Group], step: int, backward: Backward) -> StepResult:
        """Leaves the gradient of the mean loss over all `groups` in the model's parameters.

        `step` seeds dropout. `backward` backpropagates a loss, and may scale it first.
        """
        objective = self.objective.for_step(groups)
        weight = sum(map(objective.weight, groups))
        active = [group for group in groups if not objective.is_idle(group)]

        def train_on(index: int, micro_batch: list[Group]) -> dict[str, Tensor | float]:
            self._seed_micro_batch(step, index)
            return self._backward.accumulate(
                micro_batch, objective, lambda loss: backward(loss / weight)
            )

        if self.is_sharded or self._backward.shares_expert_loss:
            results = self._train_in_step(active, train_on, backward)
        else:
            results = self._run_micro_batches(active, train_on, training=True)
        token_names = _TOKEN_FIGURES if self._measures_tokens else ()
        names = ("loss", *objective.figures, *token_names)
        local_sums = [_total([result[name] for result in results]) for name in names]
        sums = dict(zip(names, self.group.sum(*local_sums), strict=True))
        token_figures = {name: sums.pop(name) / weight for name in token_names}
        return StepResult(sums, weight, self._reduce_gradients(bool(active)), token_figures)

    def log_probs(
        self, groups: Iterable[Group], temperature: float = 1
    ) -> Iterator[tuple[Group, list[Tensor]]]:
        """Yields each group of examples with the log-probabilities of their labelled tokens."""
        remaining = iter(groups)
        score = partial(self._score_micro_batch, temperature)
        is_first = True
        while block := list(islice(remaining, SCORED_GROUPS_AT_A_TIME)):
            if not is_first:
                self._between_batches()
            is_first = False
            by_id: dict[int, np.ndarray] = {}
            if self._shards:
                self._shards.keep_root()
            for result in self._run_micro_batches(block, score, training=False):
                by_id |= result
            self.finish_passes()
            rows = rows_of(block)
            local = {n: by_id[id(row)] for n, row in enumerate(rows) if id(row) in by_id}
            by_number = self.group.gather(local)
            values = (torch.from_numpy(by_number[number]) for number in range(len(rows)))
            for group in block:
                yield group, list(islice(values, len(group.rows)))

    def new_decoder(self) -> SharedDecoder:
        """Returns a decoder for a `Generator` or a `Forecaster`, which generates on all ranks.

        Each job gets a new one, because a decoder that ran out of memory keeps smaller batches.
        """
        return SharedDecoder(
            self.model, self.hardware, self.group, self.release, self._between_batches
        )

    @contextmanager
    def between_batches(self, call: Callable[[], None]) -> Iterator[None]:
        """Calls `call` between the batches that the block scores or generates, to stop by raising.

        All ranks make the same calls, so `call` may communicate with the others.
        """
        before, self._between_batches = self._between_batches, call
        try:
            yield
        finally:
            self._between_batches = before

    def weights(self) -> Weights:
        """Returns the trained weights by name. They are the model's own tensors, not copies.

        If the whole model is trained and sharded, each holds only this rank's part.
        """
        return {name: weight.detach() for name, weight in self._trained.items()}

    def copy_of_weights(self) -> Weights:
        """Returns a copy of `weights()` in the host's memory."""
        return {name: weight.to("cpu", copy=True) for name, weight in self.weights().items()}

    def load_weights(self, weights: Tensors) -> None:
        """Overwrites the trained weights with ones of the same names and shapes."""
        set_weights(self._trained, weights)

    def finish_passes(self) -> None:
        """Ends work in which the ranks may have called a sharded model unequally often."""
        if self._shards and self.group.size > 1:
            self._shards.finish()

    def release(self) -> None:
        """Undoes the model's setup for micro-batches, so that other code can call or save it.

        The next micro-batch sets the model up again.
        """
        if self._preparation:
            self._preparation.close()
        self._preparation = None

    def with_micro_batches_of(self, tokens: int) -> Self:
        """Returns a second engine on the same model, with at most `tokens` in a micro-batch."""
        self.release()
        other = copy.copy(self)
        other.tokens_per_pass = tokens
        return other

    def with_padding(self) -> "Engine":
        """Returns this engine if it pads its rows, or else one for scoring that does."""
        if self.padded:
            return self
        return Engine(self.model, self.hardware, self.tokens_per_pass, True, group=self.group)

    def _prepare(self, training: bool) -> None:
        if not self._preparation:
            self._preparation = packing.prepare(self.model, self.hardware, self.padded)
        if self.model.training != training:
            self.model.train(training)

    def _train_in_step(
        self, groups: Sequence[Group], run: Callable[[int, list[Group]], T], backward: Backward
    ) -> list[T]:
        """Calls `run` on this rank's micro-batches, with as many passes as every other rank makes.

        The ranks communicate inside each pass, so one that runs out of memory cannot start again.
        """
        self._prepare(training=True)
        share = batches.share_of(groups, self.group.rank, self.group.size)
        micro_batches = self._micro_batches(share)
        passes = self.group.maximum(len(micro_batches))
        with self.group.in_step():
            try:
                results = _run_each(run, micro_batches)
                for _ in range(passes - len(micro_batches)):
                    self._backward.keep_step(backward)
            except RuntimeError as error:
                if not runtime.is_out_of_memory(error):
                    raise
                raise RunFailed(
                    f"Out of memory. {self._how_to_save_memory(micro_batches)}"
                ) from None
        self.finish_passes()
        return results

    def _how_to_save_memory(self, micro_batches: list[list[Group]]) -> str:
        largest = max((sum(map(len, batch)) for batch in micro_batches), default=0)
        longest = _longest_part(chain(*micro_batches))
        if largest > longest and not self._backward.balances_experts:
            tokens = max(longest, largest // 2)
            return f"To continue from the last checkpoint, add hardware.tokens_per_pass={tokens}."
        less = "train.batch_size" if self._backward.balances_experts else "data.max_length"
        advice = f"more hardware.devices with hardware=fsdp, or a lower {less}"
        if not self.hardware.gradient_checkpointing:
            advice = f"hardware.gradient_checkpointing=true, {advice}"
        return f"Use {advice}."

    def _run_micro_batches(
        self, groups: Sequence[Group], run: Callable[[int, list[Group]], T], training: bool
    ) -> list[T]:
        """Splits this rank's share of `groups` into micro-batches, and calls `run` on each.

        If memory runs out, it starts again with micro-batches of half as many tokens.
        """
        self._prepare(training)
        share = batches.share_of(groups, self.group.rank, self.group.size)
        while True:
            try:
                micro_batches = self._micro_batches(share)
                run_all = partial(_run_each, run, micro_batches)
                if training and micro_batches:
                    results = self.compiler.run(run_all, partial(self._probe, micro_batches[0]))
                else:
                    results = run_all()
                runtime.drop_shape_caches(self.hardware)
                return results
            except RuntimeError as error:
                if not runtime.is_out_of_memory(error):
                    raise
            # This is outside the handler, where the traceback no longer holds the activations.
            self._halve_micro_batches(share)
            self.model.zero_grad()
            runtime.release_memory()
            log.warning(
                f"Out of memory; continuing with micro-batches of {self.tokens_per_pass:,} tokens."
            )

    def _probe(self, groups: list[Group]) -> Tensor:
        """Backpropagates a micro-batch's summed cross-entropy, with the same dropout at each call.

        A loss on pairs would magnify rounding, as it is a small difference between large sums.
        """
        objective = CrossEntropy()
        objective.temperature = self.objective.temperature
        self._seed_micro_batch(0, 0)
        return torch.as_tensor(
            self._backward.accumulate(groups, objective, Tensor.backward)["loss"]
        )

    def _micro_batches(self, groups: list[Group]) -> list[list[Group]]:
        uses_model_loss = self._backward.uses_model_loss and self.model.training
        # The loss that balances experts is not a sum over tokens, so dividing would change it.
        if uses_model_loss and self._backward.balances_experts:
            return [groups] if groups else []
        limit = self.tokens_per_pass
        # Under Unsloth the limit assumes its own loss, and leaves no room for all the logits.
        if self.hardware.backend == "unsloth" and not uses_model_loss:
            limit = min(limit, self._head.tokens_per_chunk)
        alone, together = [], []
        for group in groups:
            for part in group.parts(limit):
                if self._forward.rescales_positions(part.rows):
                    alone += [[single] for single in part.parts(1)]
                else:
                    together.append(part)
        divide = batches.padded_micro_batches if self.padded else batches.packed_micro_batches
        return [*alone, *divide(together, limit)]

    def _halve_micro_batches(self, groups: list[Group]) -> None:
        longest = _longest_part(groups)
        if self.tokens_per_pass <= longest:
            advice = "a lower data.max_length"
            if not self.hardware.gradient_checkpointing:
                advice = f"hardware.gradient_checkpointing=true, or {advice}"
            raise RunFailed(f"Out of memory on a row of {longest:,} tokens. Set {advice}.")
        self.tokens_per_pass = max(1, min(self.tokens_per_pass, sum(map(len, groups))) // 2)

    def _seed_micro_batch(self, step: int, index: int) -> None:
        """Seeds dropout, so that evaluating, sampling or resuming cannot change its masks."""
        seed = int(digest_value([self._seed, step, self.group.rank, index])[:15], 16)
        if self.model.device.type == "cpu":
            torch.default_generator.manual_seed(seed)
        else:
            torch.manual_seed(seed)

    def _reduce_gradients(self, has_gradients: bool) -> float:
        """Sums the gradients over the ranks, and returns their norm."""
        # A callback may have frozen some of the weights.
        parameters = [weight for weight in self._trained.values() if weight.requires_grad]
        # With zero gradients, the optimizer's momentum still moves them, as it does on several
        # ranks. A vision tower has none in a step without images.
        vision = vision_of(self.model)
        for parameter in parameters:
            if not has_gradients or (vision and vision.is_trained and parameter.grad is None):
                parameter.grad = torch.zeros_like(parameter)
        # FSDP has summed those of sharded weights in each backward pass.
        self.group.sum_gradients([weight for weight in parameters if not is_split(weight)])
        gradients = [weight.grad for weight in self._trained.values() if weight.grad is not None]
        return float(whole(torch.nn.utils.get_total_norm(gradients)))

    @torch.no_grad()
    def _score_micro_batch(
        self, temperature: float, index: int, groups: list[Group]
    ) -> dict[int, np.ndarray]:
        """Returns each example's token log-probabilities, keyed by the example's `id()`."""
        if index and self.group.size == 1:  # Ranks differ in their numbers of micro-batches.
            self._between_batches()
        rows = rows_of(groups)
        states = self._forward.states(rows)
        values, _ = self._head.log_probs(states, self._forward.targets(rows), temperature)
        by_row = values.cpu().split([len(row.targets) for row in rows])
        return {id(row): tensor.numpy() for row, tensor in zip(rows, by_row, strict=True)}
