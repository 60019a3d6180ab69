"""The recipe's `train.callbacks`: plain `TrainerCallback`s, across ranks and resumes."""

import inspect
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.utils.data import DataLoader
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback, set_seed
from transformers.trainer_callback import ExportableState

from runner.config.user_code import import_target
from runner.console import log
from runner.data.batches import pad
from runner.data.store import Example
from runner.errors import UserError, first_line
from runner.model.plan import RunPlan
from runner.runs.cache import digest_value
from runner.training.step import Step

if TYPE_CHECKING:
    from runner.training.trainer import RecipeTrainer

_FLAGS = (
    "should_training_stop",
    "should_epoch_stop",
    "should_log",
    "should_evaluate",
    "should_save",
)
_EVENTS_THAT_ASK = ("on_step_end", "on_epoch_end", "on_log", "on_evaluate", "on_save")
_SCALARS = (type(None), bool, int, float, str, bytes)


def callback_makers(plan: RunPlan) -> list[partial[TrainerCallback]]:
    """Imports each class and checks its arguments, so that a mistake shows before a model loads."""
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
            cause = first_line(error)
            raise UserError(
                f"train.callbacks: {target}: {cause}{'.' * (cause[-1] not in '.?')}"
            ) from error
        makers.append(partial(kind, **arguments))
    return makers


def _plain(value: Any) -> Any:
    """A copy that can be read back without unpickling anything. Other values raise TypeError."""
    if isinstance(value, np.generic):
        value = value.item()
    if type(value) in _SCALARS:
        return value
    if type(value) is torch.Tensor:
        return value.detach()
    if type(value) is dict:
        return {_plain(key): _plain(item) for key, item in value.items()}
    if type(value) in (list, tuple, set):
        return type(value)(map(_plain, value))
    raise TypeError


def _attributes_of(callback: TrainerCallback) -> dict[str, Any]:
    """Those that a checkpoint can hold, each with how to put it back."""
    own = callback.state()["attributes"] if isinstance(callback, ExportableState) else {}
    saved = {}
    for name, value in (vars(callback) | own).items():
        with suppress(TypeError):
            if isinstance(value, np.ndarray):
                saved[name] = "array", torch.tensor(value)
            elif isinstance(value, deque | dict):  # Its class and settings come from `__init__`.
                saved[name] = (
                    "items",
                    _plain(list(value) if isinstance(value, deque) else dict(value)),
                )
            else:
                saved[name] = "value", _plain(value)
    return saved


def _restore(callback: TrainerCallback, name: str, kind: str, value: Any) -> None:
    present = getattr(callback, name, None)
    if kind == "items" and isinstance(present, deque | dict):
        present.clear()
        present.extend(value) if isinstance(present, deque) else present.update(value)
    else:
        setattr(callback, name, value.numpy() if kind == "array" else value)


class _TrueTrainLoss(TrainerCallback):
    """Trainer's closing `train_loss` would leave out the steps before a resume."""

    def on_log(self, args: Any, state: Any, control: Any, logs: Any, **unused: Any) -> None:
        if "train_loss" in logs:
            rows = [{"step": 0}, *(row for row in state.log_history if "loss" in row)]
            total = sum(row["loss"] * (row["step"] - last["step"]) for last, row in pairwise(rows))
            logs["train_loss"] = state.log_history[-1]["train_loss"] = total / state.global_step


class Hooks(TrainerCallback):
    """Calls functions without arguments at events."""

    def __init__(self, trainer: Trainer, **hooks: Callable[[], None]) -> None:
        def call(hook: Callable[[], None], args: Any, state: Any, control: Any, **_: Any) -> None:
            trainer.control = control  # A callback before this one may have returned another.
            hook()

        for event, hook in hooks.items():
            setattr(self, event, partial(call, hook))


class UserCallbacks:
    """Gives the user's callbacks what a plain Trainer would, and is a part of each checkpoint."""

    def __init__(self, plan: RunPlan, step: Step, trainer: "RecipeTrainer") -> None:
        self._plan, self._step, self._trainer = plan, step, trainer
        self._callbacks = [make() for make in callback_makers(plan)]
        self._behind, self._warned = bool(trainer.progress.steps), False

    def __len__(self) -> int:
        return len(self._callbacks)

    def in_order(self) -> list[TrainerCallback]:
        """The user's callbacks, between ours. Without any of theirs, a step pays nothing."""
        before = Hooks(
            self._trainer,
            on_train_begin=self._hand_over_data,
            on_epoch_begin=self._seed,
            on_step_begin=self._seed,
            on_pre_optimizer_step=self._step.release,  # They may call the model.
            on_log=self._step.release,
        )
        after = Hooks(
            self._trainer,
            on_train_begin=self._catch_up_between_epochs,
            on_epoch_begin=self._catch_up,
            **dict.fromkeys(_EVENTS_THAT_ASK, self._agree),
        )
        return [before, _TrueTrainLoss(), *self._callbacks, after] if self else []

    def _hand_over_data(self) -> None:
        plan, args, handler = self._plan, self._trainer.args, self._trainer.callback_handler

        def collate(rows: list[Example]) -> dict[str, torch.Tensor]:
            return {
                name: torch.tensor(each, device=args.device) for name, each in pad(rows).items()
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
        """What a callback draws at random then depends on the step, and not on a resume."""
        set_seed(int(digest_value([self._plan.recipe.seed, self._trainer.progress.steps])[:8], 16))

    def _agree(self) -> None:
        """What a callback asks for on any rank holds on all."""
        control = self._trainer.control
        totals = self._step.group.add_up(*(bool(getattr(control, flag)) for flag in _FLAGS))
        for flag, total in zip(_FLAGS, totals, strict=True):
            setattr(control, flag, bool(total))

    def _catch_up_between_epochs(self) -> None:
        if self._trainer.progress.done or not self._trainer.left_in_epoch:
            self._catch_up()

    def _catch_up(self) -> None:
        """Undoes a resume's opening events, which an unbroken run does not have at this step."""
        if self._behind:
            self._behind = False
            self._trainer.restore()
            # A checkpoint is written before `on_save`, so it lacks what that event changes.
            self._trainer.announce_save()

    def state_dict(self) -> dict[str, Any]:
        saved = list(map(_attributes_of, self._callbacks))
        unsaved = [
            f"{type(callback).__name__}.{name}"
            for callback, attributes in zip(self._callbacks, saved, strict=True)
            for name in vars(callback).keys() - attributes.keys()
        ]
        history = _plain(self._trainer.state.log_history)
        return {"attributes": saved, "unsaved": sorted(unsaved), "log_history": history}

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        if stored["unsaved"] and not self._warned:
            names, self._warned = ", ".join(stored["unsaved"]), True
            log.warning(f"train.callbacks: no checkpoint can hold {names}, which start anew.")
        self._trainer.state.log_history = stored["log_history"]
        for callback, attributes in zip(self._callbacks, stored["attributes"], strict=True):
            for name, (kind, value) in attributes.items():
                _restore(callback, name, kind, value)
