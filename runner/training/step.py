"""A step's loss and gradients, which are the same however its rows are shared out and cut.

A step's groups are shared between the ranks, and each rank cuts its share into passes that fit in
memory. A pass runs the model on its rows, side by side or padded, and takes the head a chunk of
tokens at a time. The objective turns the log-probabilities into the loss.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import islice

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from runner.config.schema import Hardware
from runner.console import log
from runner.data import batches
from runner.data.store import IGNORED, Example, Group
from runner.errors import RunFailed
from runner.model import attention, runtime, traits
from runner.model.memory import LOGITS_PER_CHUNK
from runner.model.plan import trainable
from runner.model.traits import CausalLM, has_dropout, has_expert_loss, without_adapter_wrapper
from runner.runs.cache import digest_value
from runner.training.objectives import CrossEntropy, Objective
from runner.training.ranks import ProcessGroup

Backward = Callable[[Tensor], None]
Passed = tuple[list[Group], dict[str, Tensor], Tensor]
"""A pass's groups, the objective's sums, and the log-probability of each trained token."""
_EVAL_GROUPS_AT_A_TIME = 256
_SHORTEST_SHARED_PREFIX = 8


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
        self._neftune_alpha, self._objective = neftune_alpha, objective or CrossEntropy()
        self._inner, self._device = without_adapter_wrapper(model), model.device
        self._parameters = list(trainable(model).values())
        self._has_noise = bool(neftune_alpha) or has_dropout(model)
        vocabulary_size = self._inner.config.get_text_config().vocab_size
        self._chunk = max(1, LOGITS_PER_CHUNK[hardware.device] // vocabulary_size)
        self._rope_switch = traits.rope_switch(self._inner.config)
        self._prepared: ExitStack | None = None

    def gradients(self, groups: Sequence[Group], number: int, backward: Backward) -> StepResult:
        """Leaves the gradient of the mean loss of all `groups` in every rank's parameters."""
        weight = sum(map(self._objective.weight, groups))
        names = ("loss", *self._objective.figures)
        passes = self._run_passes(groups, number, lambda loss: backward(loss / weight))
        own = (sum(float(found[name]) for _, found, _ in passes) for name in names)
        sums = dict(zip(names, self.group.add_up(*own), strict=True))
        self.group.add_up_gradients([each for each in self._parameters if each.requires_grad])
        gradients = [each.grad for each in self._parameters if each.grad is not None]
        return StepResult(sums, weight, float(torch.nn.utils.get_total_norm(gradients)))

    @torch.no_grad()
    def held_out(self, groups: Iterable[Group]) -> np.ndarray:
        """For each group: its loss, its weight, and its trained tokens' summed log-probability."""
        found, left = [], iter(groups)
        while some := list(islice(left, _EVAL_GROUPS_AT_A_TIME)):
            own = {id(group): [0.0] * 3 for group in some}
            for part, _, log_probs in self._run_passes(some):
                rows = iter(log_probs.cpu().split([len(r.targets) for g in part for r in g.rows]))
                for group in part:
                    values = list(islice(rows, len(group.rows)))
                    loss = self._objective.loss([group], values)["loss"]
                    figures = (loss, self._objective.weight(group), torch.cat(values).sum())
                    own[id(group)] = list(map(float, figures))
            found += self.group.add_up(*(x for group in some for x in own[id(group)]))
        return np.reshape(found, (-1, 3))

    def release(self) -> None:
        """Makes the model the stock one again, for generating or saving, until the next pass."""
        if self._prepared:
            self._prepared.close()
        self._prepared = None

    def _run_passes(
        self, groups: Sequence[Group], number: int = 0, backward: Backward | None = None
    ) -> list[Passed]:
        """What this rank's share of the groups gave."""
        self._prepared = self._prepared or attention.prepare(
            self.model, self._hardware, self._padded
        )
        if self.model.training != bool(backward):
            self.model.train(bool(backward))
        own = batches.share_of(groups, self.group.rank, self.group.size)
        while True:
            try:
                passes = []
                for index, part in enumerate(self._cut(own)):
                    if backward:
                        self._seed_pass(number, index)
                    passes.append(self._pass(part, backward))
                runtime.drop_shape_caches(self._hardware)
                return passes
            except RuntimeError as error:
                if not runtime.is_out_of_memory(error):
                    raise
            # Outside the handler, where the traceback no longer holds the activations.
            self._halve_passes(own)

    def _cut(self, groups: list[Group]) -> list[list[Group]]:
        # The loss that balances experts is no sum over tokens, so a cut would change it.
        if has_expert_loss(self.model) and self.model.training:
            return [groups] if groups else []
        cut = batches.padded_passes if self._padded else batches.packed_passes
        # A row past the switch would change the positions of the others in its pass.
        short = [group for group in groups if not self._is_past_rope_switch(group.rows)]
        long = [[group] for group in groups if self._is_past_rope_switch(group.rows)]
        # Unsloth trains without logits, so its passes have no room for all of them.
        needs_room = self._hardware.backend == "unsloth" and not self.model.training
        limit = min(self.tokens_per_pass, self._chunk) if needs_room else self.tokens_per_pass
        return [*long, *cut(short, limit)]

    def _is_past_rope_switch(self, rows: Sequence[Example]) -> bool:
        return bool(self._rope_switch and max(map(len, rows)) > self._rope_switch)

    def _halve_passes(self, groups: list[Group]) -> None:
        if self.tokens_per_pass <= (longest := max(map(len, groups), default=0)):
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

    def _pass(self, groups: list[Group], backward: Backward | None) -> Passed:
        rows = [row for group in groups for row in group.rows]
        sizes = [len(row.targets) for row in rows]
        if self._is_past_rope_switch(rows) and traits.rope_type(self._inner.config) == "dynamic":
            self._forget_longest_row(rows[0])
        if backward and self._padded and type(self._objective) is CrossEntropy:
            # The model's own loss has its experts' term, and Unsloth's needs no logits.
            loss = self._forward_padded(rows, with_loss=True) * sum(sizes)
            backward(loss)
            return groups, {"loss": loss.detach()}, loss.new_empty(0)

        def objective(log_probs: Tensor) -> dict[str, Tensor]:
            return self._objective.loss(groups, log_probs.split(sizes))

        states = self._forward_padded(rows) if self._padded else self._forward_packed(rows)
        targets = self._tensor(np.concatenate([row.targets for row in rows]))
        slopes = None
        if backward:
            # How the loss depends on each log-probability. For a linear one, any values tell that.
            linear = self._objective.is_linear
            values = targets.float() if linear else self._through_head(states, targets)
            (slopes,) = torch.autograd.grad(objective(values.requires_grad_())["loss"], values)
        log_probs = self._through_head(states, targets, slopes, backward)
        return groups, objective(log_probs), log_probs

    @torch.no_grad()
    def _forget_longest_row(self, row: Example) -> None:
        """Dynamic RoPE stays scaled for the longest row so far, until it meets a short one."""
        start = Example(row.input_ids[:2], row.input_ids[:2])
        (self._forward_padded if self._padded else self._forward_packed)([start])

    def _through_head(
        self,
        states: Tensor,
        targets: Tensor,
        slopes: Tensor | None = None,
        backward: Backward | None = None,
    ) -> Tensor:
        """Log-probabilities. Each chunk of logits is taken, differentiated and freed in turn."""
        chunks, log_probs = states.detach().split(self._chunk), []
        for start, chunk in zip(range(0, len(states), self._chunk), chunks, strict=True):
            part = slice(start, start + self._chunk)
            with torch.set_grad_enabled(bool(backward)):
                logits = self._logits(chunk.requires_grad_(bool(backward)))
                values = -cross_entropy(logits, targets[part], reduction="none")
            del logits
            if backward and slopes is not None:
                backward(values @ slopes[part])
            log_probs.append(values.detach())
        if backward and states.requires_grad:
            states.backward(torch.cat([chunk.grad for chunk in chunks]))
        return torch.cat(log_probs)

    def _logits(self, states: Tensor) -> Tensor:
        if self._padded:
            return states.float()
        with runtime.autocast(self._hardware):
            return traits.logits_of(self._inner, states)

    def _forward_padded(self, rows: list[Example], with_loss: bool = False) -> Tensor:
        """The stock forward pass: the logits that predict the trained tokens, or its mean loss."""
        inputs = {name: self._tensor(each) for name, each in batches.pad(rows).items()}
        options = {"use_cache": False}
        if has_expert_loss(self.model) and not self.model.training:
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
        hidden, places = self.hidden_states(inputs, lengths)
        return hidden.index_select(0, self._tensor(places[labels != IGNORED]))

    def hidden_states(
        self, rows: list[np.ndarray], whole_lengths: list[int] | None = None
    ) -> tuple[Tensor, np.ndarray]:
        """The sequence's last hidden states, and where each token of each row lies in them."""
        lengths, prefix = [len(row) for row in rows], self._shared_prefix(rows)
        positions = np.concatenate([np.arange(length) for length in lengths])
        computed = (positions >= prefix) | (np.arange(len(positions)) < prefix)
        places = np.where(positions < prefix, positions, computed.cumsum() - 1)
        layout = attention.Layout.of(lengths, self._hardware, self._device)
        if prefix:
            layout.spread, layout.gather = self._tensor(places), self._tensor(computed.nonzero()[0])
        ids, at = self._tensor(np.concatenate(rows)[computed]), self._tensor(positions[computed])
        with self._forward_context(np.repeat(whole_lengths or lengths, lengths)[computed][None]):
            return attention.hidden_states(self._inner, ids, at, layout), places

    def _shared_prefix(self, rows: list[np.ndarray]) -> int:
        """Tokens that all rows start with are computed once, unless each needs its own noise."""
        if len(rows) == 1 or (self._has_noise and self.model.training):
            return 0
        shortest = min(map(len, rows))
        same = (np.stack([row[:shortest] for row in rows]) == rows[0][:shortest]).all(0)
        length = shortest if same.all() else int(same.argmin())
        return length if length >= _SHORTEST_SHARED_PREFIX else 0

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
