"""Runs the `TrainerCallback`s of `train.callbacks`, consistently across ranks and resumes."""

import inspect
import json
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, Protocol

import torch
from torch.utils.data import DataLoader
from transformers import (
    EarlyStoppingCallback,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
    set_seed,
)
from transformers.trainer_callback import CallbackHandler

from runner.config.user_code import import_target
from runner.data.batches import pad
from runner.data.store import Example
from runner.distributed.tensors import whole
from runner.engine.engine import Engine
from runner.errors import UserError, first_line, with_full_stop
from runner.model.plan import RunPlan, trainable
from runner.runs import storage
from runner.runs.cache import digest_value
from runner.system.console import log
from runner.training import callback_state
from runner.training.trainer_state import Progress

_FLAGS = (
    "should_training_stop",
    "should_epoch_stop",
    "should_log",
    "should_evaluate",
    "should_save",
)
_EVENTS = [name for name in vars(TrainerCallback) if name.startswith("on_")]
_EVENTS_THAT_ASK = ("on_step_end", "on_epoch_end", "on_log", "on_evaluate")


class _Trainer(Protocol):
    """The parts of `RecipeTrainer` that the callbacks need, declared to avoid a circular import."""

    args: TrainingArguments
    state: TrainerState
    control: TrainerControl
    callback_handler: CallbackHandler
    progress: Progress

    @property
    def steps_left_in_epoch(self) -> int: ...

    def restore(self) -> None: ...

    def announce_save(self) -> None: ...


def callback_makers(plan: RunPlan) -> list[partial[TrainerCallback]]:
    """Returns a constructor for each callback, after importing it and checking its arguments.

    A mistake in `train.callbacks` is then reported before a model loads.
    """
    makers = []
    for entry in plan.recipe.train.callbacks:
        arguments = dict(entry)
        target = arguments.pop("_target_")
        try:
            kind = import_target(target)
            if not (isinstance(kind, type) and issubclass(kind, TrainerCallback)):
                raise UserError("it is no subclass of transformers.TrainerCallback")
            if issubclass(kind, EarlyStoppingCallback) and not len(plan.data.eval):
                raise UserError("it needs held-out rows, and there are none")
            inspect.signature(kind).bind(**arguments)
        except (UserError, TypeError) as error:
            cause = with_full_stop(first_line(error))
            raise UserError(f"train.callbacks: {target}: {cause}") from error
        makers.append(partial(kind, **arguments))
    return makers


class _TrueTrainLoss(TrainerCallback):
    """Corrects Trainer's final `train_loss`, which would leave out the steps before a resume."""

    def on_log(self, args: Any, state: Any, control: Any, logs: Any, **unused: Any) -> None:
        if "train_loss" in logs:
            rows = [{"step": 0}, *(row for row in state.log_history if "loss" in row)]
            total = sum(row["loss"] * (row["step"] - last["step"]) for last, row in pairwise(rows))
            logs["train_loss"] = state.log_history[-1]["train_loss"] = total / state.global_step


def hooks(trainer: _Trainer, **by_event: Callable[[], None]) -> TrainerCallback:
    """Returns a `TrainerCallback` that calls, at each event in `by_event`, that event's function.

    The functions take no arguments.
    """

    def call(hook: Callable[[], None], args: Any, state: Any, control: Any, **unused: Any) -> None:
        trainer.control = control  # An earlier callback may have returned a new `TrainerControl`.
        hook()

    # A new class is made each time, because Trainer warns about two callbacks of one class.
    methods = {event: staticmethod(partial(call, hook)) for event, hook in by_event.items()}
    return type("Hooks", (TrainerCallback,), methods)()


class UserCallbacks:
    """Gives the user's callbacks what a plain Trainer would, and checkpoints their state."""

    def __init__(self, plan: RunPlan, engine: Engine, trainer: _Trainer) -> None:
        self._plan = plan
        self._engine = engine
        self._trainer = trainer
        self._callbacks = [make() for make in callback_makers(plan)]
        self._must_restore = trainer.progress.steps > 0
        self._warned = False
        self._sums: list[float] = []

    def __len__(self) -> int:
        return len(self._callbacks)

    def in_order(self) -> list[TrainerCallback]:
        """Returns the user's callbacks for Trainer, or an empty list if the user has none.

        The runner's own hooks come before and after them, to keep ranks and resumed runs
        consistent.
        """
        if not self._callbacks:
            return []
        before = hooks(
            self._trainer,
            on_train_begin=self._hand_over_data,
            on_epoch_begin=self._seed,
            on_step_begin=self._seed,
            on_pre_optimizer_step=self._engine.release,  # A callback may call the model.
            on_log=self._engine.release,
            on_save=self._before_on_save,
        )
        after = hooks(
            self._trainer,
            on_train_begin=self._catch_up_between_epochs,
            on_epoch_begin=self._catch_up,
            on_save=self._after_on_save,
            **dict.fromkeys(_EVENTS_THAT_ASK, self._agree),
        )
        # A callback may call a sharded model on some ranks only.
        finish = hooks(self._trainer, **dict.fromkeys(_EVENTS, self._engine.finish_passes))
        return [before, _TrueTrainLoss(), *self._callbacks, finish, after]

    def _hand_over_data(self) -> None:
        """Gives the callbacks the tokenizer, and data loaders of ordinary padded batches."""
        plan = self._plan
        args = self._trainer.args
        handler = self._trainer.callback_handler

        def collate(rows: list[Example]) -> dict[str, torch.Tensor]:
            return {
                name: torch.tensor(array, device=args.device) for name, array in pad(rows).items()
            }

        first_epoch = list(map(plan.batches.rows, range(plan.batches.steps_per_epoch)))
        handler.processing_class = plan.vocabulary.tokenizer
        handler.train_dataloader = DataLoader(
            plan.data.train, batch_sampler=first_epoch, collate_fn=collate
        )
        handler.eval_dataloader = DataLoader(
            plan.data.eval, args.eval_batch_size, collate_fn=collate
        )

    def _seed(self) -> None:
        """Seeds the global generators from the step, so that a resume changes no random number."""
        set_seed(int(digest_value([self._plan.recipe.seed, self._trainer.progress.steps])[:8], 16))

    def _agree(self) -> None:
        """Sets each flag of `TrainerControl` on all ranks if a callback has set it on any."""
        control = self._trainer.control
        totals = self._engine.group.sum(*(bool(getattr(control, flag)) for flag in _FLAGS))
        for flag, total in zip(_FLAGS, totals, strict=True):
            setattr(control, flag, bool(total))

    def _catch_up_between_epochs(self) -> None:
        if self._trainer.progress.done or not self._trainer.steps_left_in_epoch:
            self._catch_up()

    def _catch_up(self) -> None:
        """Restores the checkpoint again after a resume's `on_train_begin` and `on_epoch_begin`.

        An uninterrupted run fires no such events at this step, so whatever the user's callbacks did
        in them must be undone.
        """
        if not self._must_restore:
            return
        self._must_restore = False
        self._trainer.restore()
        # If this file is missing or damaged, `on_save` is fired again.
        with suppress(Exception):
            self.load_state_dict(torch.load(self._after_save, "cpu", weights_only=True))
            self._trainer.progress.save_due = False
        self._trainer.announce_save()

    @property
    def _after_save(self) -> Path:
        """The path of the file that holds the callbacks' state after their `on_save` event.

        The checkpoint is written before that event, so it lacks what `on_save` changes.
        """
        step = self._trainer.progress.steps
        return Path(self._trainer.args.output_dir, f"checkpoint-{step}", "after_on_save.pt")

    def _weight_sums(self) -> list[float]:
        return [float(whole(weight.sum())) for weight in self._engine.weights().values()]

    def _before_on_save(self) -> None:
        self._sums = self._weight_sums()

    def _after_on_save(self) -> None:
        self._agree()
        # If `on_save` changed the weights or stopped the run, a resume has to fire it again.
        stopping = self._trainer.control.should_training_stop and not self._trainer.progress.done
        is_unchanged = self._sums == self._weight_sums()
        if self._engine.group.is_leader and is_unchanged and not stopping:
            with storage.atomic_path(self._after_save) as scratch:
                torch.save(self.state_dict(), scratch)

    def state_dict(self) -> dict[str, Any]:
        saved, unsaved = [], []
        for callback in self._callbacks:
            attributes: dict[str, Any] = {}
            saved.append(attributes)
            for name, value in callback_state.attributes_of(callback).items():
                try:
                    attributes[name] = callback_state.encode(value)
                except (TypeError, RecursionError):
                    unsaved.append(f"{type(callback).__name__}.{name}")
        return {
            "attributes": saved,
            "unsaved": unsaved,
            "log_history": json.dumps(self._trainer.state.log_history, default=str),
            "trainable": list(trainable(self._engine.model)),  # A callback may freeze layers.
        }

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        if stored["unsaved"] and not self._warned:
            self._warned = True
            names = ", ".join(stored["unsaved"])
            log.warning(f"train.callbacks: no checkpoint can hold {names}, which start anew.")
        self._trainer.state.log_history = json.loads(stored["log_history"])
        trained = set(stored["trainable"])
        for name, weight in self._engine.model.named_parameters():
            weight.requires_grad_(name in trained)
        for callback, attributes in zip(self._callbacks, stored["attributes"], strict=True):
            for name, value in attributes.items():  # A frozen dataclass refuses `setattr`.
                decoded = callback_state.decode(value, self._trainer.args.device)
                object.__setattr__(callback, name, decoded)
