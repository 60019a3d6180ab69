"""A step's loss and gradients, which are the same however its rows are shared out and cut.

A step's groups are shared between the ranks, and each rank cuts its share into passes that fit in
memory. A pass runs the model on its rows, side by side or padded, and takes the head a chunk of
tokens at a time. The objective turns the log-probabilities into the loss.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from runner.config.schema import Hardware
from runner.data import batches
from runner.data.store import IGNORED, Example, Group
from runner.engine.objectives import CrossEntropy, Objective
from runner.engine.ranks import ProcessGroup
from runner.errors import RunFailed
from runner.model import packing, runtime, traits
from runner.model.cpu import fused_layers
from runner.model.memory import LOGITS_PER_CHUNK
from runner.model.plan import trainable
from runner.model.traits import CausalLM, has_dropout, has_expert_loss, without_adapter_wrapper
from runner.runs.cache import digest_value
from runner.system.console import log

Backward = Callable[[Tensor], None]
T = TypeVar("T")
_EVAL_GROUPS_AT_A_TIME = 256
# Sharing fewer of a pass's tokens saves less than it costs to copy them out for attention.
_LEAST_SHARED = 0.02


@dataclass
class StepResult:
    sums: dict[str, float] = field(default_factory=dict)
    """The loss and the objective's figures, summed over the step's groups."""
    weight: float = 0
    gradient_norm: float = 0

    @property
    def loss(self) -> float:
        return self.sums["loss"] / self.weight


class Step:
    def __init__(
        self,
        model: CausalLM,
        hardware: Hardware,
        tokens_per_pass: int,
        padded: bool = False,
        seed: int = 0,
        neftune_alpha: float = 0,
        objective: Objective | None = None,
        group: ProcessGroup | None = None,
    ) -> None:
        # PEFT's wrapper starts in training mode around a base that is not, and would hide that.
        self.model, self.tokens_per_pass = model.eval(), tokens_per_pass
        self.group = group or ProcessGroup.current()
        self._hardware, self._padded, self._seed = hardware, padded, seed
        self._neftune_alpha = neftune_alpha
        self.objective = objective or CrossEntropy()
        self._takes_stock_loss = padded and type(self.objective) is CrossEntropy
        self._inner, self._device = without_adapter_wrapper(model), model.device
        self._parameters = list(trainable(model).values())
        self._has_noise = bool(neftune_alpha) or has_dropout(model)
        vocabulary_size = self._inner.config.get_text_config().vocab_size
        self._chunk = max(1, LOGITS_PER_CHUNK[hardware.device] // vocabulary_size)
        self._rope_switch = traits.rope_switch(self._inner.config)
        self._prepared: ExitStack | None = None

    def gradients(self, groups: Sequence[Group], number: int, backward: Backward) -> StepResult:
        """Leaves the gradient of the mean loss of all `groups` in every rank's parameters."""
        objective = self.objective.for_step(groups)
        weight, names = sum(map(objective.weight, groups)), ("loss", *objective.figures)
        busy = [group for group in groups if not objective.is_idle(group)]

        def learn(index: int, part: list[Group]) -> dict[str, Tensor]:
            self._seed_pass(number, index)
            return self._learn(part, objective, lambda loss: backward(loss / weight))

        passes = self._run_passes(busy, learn, training=True)
        own = (sum(float(found[name]) for found in passes) for name in names)
        sums = dict(zip(names, self.group.add_up(*own), strict=True))
        trained = [each for each in self._parameters if each.requires_grad]
        for parameter in [] if busy else trained:  # The optimizer's momentum still moves them.
            parameter.grad = torch.zeros_like(parameter)
        self.group.add_up_gradients(trained)
        gradients = [each.grad for each in self._parameters if each.grad is not None]
        return StepResult(sums, weight, float(torch.nn.utils.get_total_norm(gradients)))

    def log_probs(
        self, groups: Iterable[Group], temperature: float = 1
    ) -> Iterator[tuple[Group, list[Tensor]]]:
        """Each group, with its rows' log-probabilities. All ranks share the work, and get all."""
        left = iter(groups)
        while some := list(islice(left, _EVAL_GROUPS_AT_A_TIME)):
            passes = self._run_passes(some, partial(self._measure, temperature), training=False)
            rows = [id(row) for group in some for row in group.rows]
            own = {row: values for found in passes for row, values in found.items()}
            found = self.group.gather({n: own[row] for n, row in enumerate(rows) if row in own})
            values = (torch.from_numpy(found[n]) for n in range(len(rows)))
            yield from ((group, list(islice(values, len(group.rows)))) for group in some)

    def release(self) -> None:
        """Makes the model the stock one again, for generating or saving, until the next pass."""
        if self._prepared:
            self._prepared.close()
        self._prepared = None

    def _run_passes(
        self, groups: Sequence[Group], run: Callable[[int, list[Group]], T], training: bool
    ) -> list[T]:
        """What each pass over this rank's share of the groups gave."""
        self._prepared = self._prepared or packing.prepare(self.model, self._hardware, self._padded)
        if self.model.training != training:
            self.model.train(training)
        own = batches.share_of(groups, self.group.rank, self.group.size)
        while True:
            try:
                passes = [run(index, part) for index, part in enumerate(self._cut(own))]
                runtime.drop_shape_caches(self._hardware)
                return passes
            except RuntimeError as error:
                if not runtime.is_out_of_memory(error):
                    raise
            # Outside the handler, where the traceback no longer holds the activations.
            self._halve_passes(own)

    def _cut(self, groups: list[Group]) -> list[list[Group]]:
        # The loss that balances experts is no sum over tokens, so a cut would change it.
        by_stock_loss = self._takes_stock_loss and self.model.training
        if by_stock_loss and has_expert_loss(self.model):
            return [groups] if groups else []
        # Unsloth's own loss needs no logits, so its passes have no room for all of them.
        needs_room = self._hardware.backend == "unsloth" and not by_stock_loss
        limit = min(self.tokens_per_pass, self._chunk) if needs_room else self.tokens_per_pass
        groups = [part for group in groups for part in group.parts(limit)]
        cut = batches.padded_passes if self._padded else batches.packed_passes
        # A row past the switch would change the positions of the others in its pass.
        short = [group for group in groups if not self._is_past_rope_switch(group.rows)]
        long = [
            [part]
            for group in groups
            if self._is_past_rope_switch(group.rows)
            for part in group.parts(1)
        ]
        return [*long, *cut(short, limit)]

    def _is_past_rope_switch(self, rows: Sequence[Example]) -> bool:
        return bool(self._rope_switch and max(map(len, rows)) > self._rope_switch)

    def _halve_passes(self, groups: list[Group]) -> None:
        longest = max((len(part) for group in groups for part in group.parts(1)), default=0)
        if self.tokens_per_pass <= longest:
            raise RunFailed(
                f"Out of memory on a row of {longest:,} tokens. Type "
                "hardware.gradient_checkpointing=true, or a lower data.max_length."
            )
        self.model.zero_grad()
        runtime.release_memory()
        self.tokens_per_pass = max(1, min(self.tokens_per_pass, sum(map(len, groups))) // 2)
        log.warning(f"Out of memory; going on with {self.tokens_per_pass:,} tokens a pass.")

    def _seed_pass(self, number: int, index: int) -> None:
        """So that evaluating, sampling or resuming between steps cannot shift dropout."""
        seed = int(digest_value([self._seed, number, self.group.rank, index])[:15], 16)
        (torch.default_generator if self._device.type == "cpu" else torch).manual_seed(seed)

    @torch.no_grad()
    def _measure(
        self, temperature: float, index: int, groups: list[Group]
    ) -> dict[int, np.ndarray]:
        """By each row's `id`."""
        rows = [row for group in groups for row in group.rows]
        values, _ = self._through_head(*self._forward(groups), temperature)
        split = values.cpu().split([len(row.targets) for row in rows])
        return {id(row): each.numpy() for row, each in zip(rows, split, strict=True)}

    def _learn(
        self, groups: list[Group], objective: Objective, backward: Backward
    ) -> dict[str, Tensor]:
        """Adds the pass's gradients, and returns the objective's sums."""
        sizes = [len(row.targets) for group in groups for row in group.rows]
        if self._takes_stock_loss:  # It has the experts' term, and Unsloth's needs no logits.
            loss = self._forward(groups, with_loss=True)[0] * sum(sizes)
            backward(loss)
            return {"loss": loss.detach()}

        def slopes_at(log_probs: Tensor) -> Tensor:
            """How the loss depends on each log-probability."""
            values = log_probs.detach().requires_grad_()
            loss = objective.loss(groups, values.split(sizes))["loss"]
            return torch.autograd.grad(loss, values)[0]

        states, targets = self._forward(groups)
        head = partial(self._through_head, states, targets, objective.temperature)
        if objective.is_linear or self._padded or self._logits(states[:0].detach()).requires_grad:
            slopes = slopes_at(targets.float() if objective.is_linear else head()[0])
            log_probs, gradients = head(lambda values, part: backward(values @ slopes[part]))
            if states.requires_grad:
                states.backward(torch.cat(gradients))
        else:  # With a frozen head, a token's gradient can be taken first and weighted later.
            log_probs, gradients = head(lambda values, _: values.sum().backward())
            backward((states * (torch.cat(gradients) * slopes_at(log_probs)[:, None])).sum())
        return objective.loss(groups, log_probs.split(sizes))

    def _forward(self, groups: list[Group], with_loss: bool = False) -> tuple[Tensor, Tensor]:
        """What predicts each trained token, and those tokens."""
        rows = [row for group in groups for row in group.rows]
        if self._is_past_rope_switch(rows) and traits.rope_type(self._inner.config) == "dynamic":
            with torch.no_grad():  # It stays scaled for the longest row until it meets a short one.
                self._forward([Group((Example(rows[0].input_ids[:2], rows[0].input_ids[:2]),))])
        found = (
            self._forward_padded(rows, with_loss) if self._padded else self._forward_packed(rows)
        )
        return found, self._tensor(np.concatenate([row.targets for row in rows]))

    def _through_head(
        self,
        states: Tensor,
        targets: Tensor,
        temperature: float,
        differentiate: Callable[[Tensor, slice], None] | None = None,
    ) -> tuple[Tensor, list[Tensor]]:
        """Log-probabilities and the states' gradients. Logits exist only a chunk at a time."""
        chunks, log_probs = states.detach().split(self._chunk), []
        for start, chunk in zip(range(0, len(states), self._chunk), chunks, strict=True):
            part = slice(start, start + self._chunk)
            with torch.set_grad_enabled(bool(differentiate)):
                logits = self._logits(chunk.requires_grad_(bool(differentiate)))
                logits = logits if temperature == 1 else logits / temperature
                values = -cross_entropy(logits, targets[part], reduction="none")
            del logits
            if differentiate:
                differentiate(values, part)
            log_probs.append(values.detach())
        return torch.cat(log_probs), [chunk.grad for chunk in chunks]

    def _logits(self, states: Tensor) -> Tensor:
        if self._padded:
            return states.float()
        with runtime.autocast(self._hardware):
            return traits.logits_of(self._inner, states)

    def _forward_padded(self, rows: list[Example], with_loss: bool) -> Tensor:
        """The stock forward pass: the logits that predict the trained tokens, or its mean loss."""
        inputs = {name: self._tensor(each) for name, each in batches.pad(rows).items()}
        options = {"use_cache": False}
        if has_expert_loss(self.model) and not with_loss:
            options["output_router_logits"] = False
        labels = inputs["labels"] if with_loss else inputs.pop("labels")
        with self._forward_context(np.array([[len(row)] for row in rows])):
            output = self.model(**inputs, **options)
        return output.loss if with_loss else output.logits[:, :-1][labels[:, 1:] != IGNORED]

    def _forward_packed(self, rows: list[Example]) -> Tensor:
        """The hidden states that predict the trained tokens, with the rows side by side."""
        # A row ends with the token that predicts its last label; nothing later matters.
        ends = [int((row.labels != IGNORED).nonzero()[0][-1]) for row in rows]
        lengths = [len(row) for row in rows]
        if len(rows) > 1 and {end + 1 for end in ends} == set(lengths) == {lengths[0]}:
            ends = lengths  # Whole blocks: kernels prefer 128 to 127.
        if self._is_past_rope_switch(rows):
            ends = lengths  # The whole row's length decides how its positions are scaled.
        inputs = [row.input_ids[:end] for row, end in zip(rows, ends, strict=True)]
        shifted = (np.append(row.labels[1:], IGNORED) for row in rows)
        labels = np.concatenate([each[:end] for each, end in zip(shifted, ends, strict=True)])
        return self.hidden_states(inputs, labels != IGNORED, lengths)

    def hidden_states(
        self, rows: list[np.ndarray], wanted: np.ndarray, whole_lengths: Sequence[int] = ()
    ) -> Tensor:
        """The last hidden states of the rows' tokens at which `wanted` is true."""
        lengths = [len(row) for row in rows]
        positions = np.concatenate([np.arange(length) for length in lengths])
        computed, places = np.ones(len(positions), bool), np.arange(len(positions))
        is_noisy = self._has_noise and self.model.training
        if not is_noisy:  # Else each token needs its own noise.
            shared = batches.share_prefixes(rows)
            if shared[0].mean() <= 1 - _LEAST_SHARED:
                computed, places = shared
        layout = packing.Layout.of(lengths, self._hardware, self._device)
        if not computed.all():
            layout.spread, layout.gather = self._tensor(places), self._tensor(computed.nonzero()[0])
        ids, at = self._tensor(np.concatenate(rows)[computed]), self._tensor(positions[computed])
        taken = self._tensor(places[wanted])
        if not is_noisy and fused_layers.supports(self._inner, self._hardware):
            return fused_layers.hidden_states(self._inner, ids, at, layout, taken)
        with self._forward_context(np.repeat(whole_lengths or lengths, lengths)[computed][None]):
            return packing.hidden_states(self._inner, ids, at, layout).index_select(0, taken)

    @contextmanager
    def _forward_context(self, row_lengths: np.ndarray) -> Iterator[None]:
        """`row_lengths` holds, for each token, the length of its own row, which scales NEFTune."""

        def add_noise(module: torch.nn.Module, inputs: object, embedded: Tensor) -> Tensor:
            size = self._neftune_alpha / np.sqrt(row_lengths * embedded.shape[-1], dtype=np.float32)
            noise = torch.empty_like(embedded).uniform_(-1, 1) * self._tensor(size)[..., None]
            return embedded + noise.to(embedded.dtype)

        with ExitStack() as stack, runtime.autocast(self._hardware):
            if self._neftune_alpha and self.model.training:
                stack.enter_context(
                    self._inner.get_input_embeddings().register_forward_hook(add_noise)
                )
            yield

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._device)
