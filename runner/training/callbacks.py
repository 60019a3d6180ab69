"""The recipe's `train.callbacks`: plain `TrainerCallback`s, across ranks and resumes."""

import inspect
import json
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch
from torch.utils.data import DataLoader
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback, set_seed
from transformers.trainer_callback import ExportableState

from runner.config.user_code import import_target
from runner.data.batches import pad
from runner.data.store import Example
from runner.engine.core import Step
from runner.errors import UserError, first_line
from runner.model.plan import RunPlan, trainable
from runner.runs import storage
from runner.runs.cache import digest_value
from runner.system.console import log

if TYPE_CHECKING:
    from runner.training.trainer import RecipeTrainer

_FLAGS = (
    "should_training_stop",
    "should_epoch_stop",
    "should_log",
    "should_evaluate",
    "should_save",
)
_EVENTS_THAT_ASK = ("on_step_end", "on_epoch_end", "on_log", "on_evaluate")
_SCALARS = (type(None), bool, int, float, str, bytes)
_CLASSES: dict[str, Any] = {
    kind.__name__: kind
    for kind in (int, float, list, tuple, set, dict, deque, defaultdict, Counter, OrderedDict)
}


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


def _encode(value: Any) -> Any:
    """A form that can be read back without unpickling anything. Other values raise TypeError."""
    value = value.item() if isinstance(value, np.generic) else value
    if type(value) in _SCALARS:
        return value
    if type(value) is torch.Tensor:
        return "tensor", value.detach(), value.device.type != "cpu"
    if type(value) is np.ndarray:
        return "array", torch.from_numpy(value.copy()), None
    # What else the class takes: a deque's length, or the name of a defaultdict's factory.
    factory = getattr(value, "default_factory", None)
    if not {type(value), factory or int} <= {*_CLASSES.values()}:
        raise TypeError
    items = value.items() if isinstance(value, dict) else value
    setting = factory.__name__ if factory else getattr(value, "maxlen", None)
    return type(value).__name__, list(map(_encode, items)), setting


def _decode(encoded: Any, device: torch.device) -> Any:
    if type(encoded) in _SCALARS:
        return encoded
    kind, content, setting = encoded
    if kind in ("tensor", "array"):
        return (
            content.numpy().copy()
            if kind == "array"
            else content.to(device if setting else "cpu", copy=True)
        )
    items = [_decode(item, device) for item in content]
    if kind == "defaultdict":
        return defaultdict(_CLASSES.get(setting), items)
    if kind == "deque":
        return deque(items, setting)
    return _CLASSES[kind](dict(items) if kind == "Counter" else items)


def _attributes_of(callback: TrainerCallback) -> dict[str, Any]:
    """All of them, unless it says itself which are its state."""
    if isinstance(callback, ExportableState):
        return callback.state()["attributes"]
    own = object.__getstate__(callback) or {}  # With slots, it is a pair of dicts.
    return (own[0] or {}) | own[1] if isinstance(own, tuple) else cast(dict[str, Any], own)


class _TrueTrainLoss(TrainerCallback):
    """Trainer's closing `train_loss` would leave out the steps before a resume."""

    def on_log(self, args: Any, state: Any, control: Any, logs: Any, **unused: Any) -> None:
        if "train_loss" in logs:
            rows = [{"step": 0}, *(row for row in state.log_history if "loss" in row)]
            total = sum(row["loss"] * (row["step"] - last["step"]) for last, row in pairwise(rows))
            logs["train_loss"] = state.log_history[-1]["train_loss"] = total / state.global_step


def hooks(trainer: Trainer, **by_event: Callable[[], None]) -> TrainerCallback:
    """A callback that calls functions without arguments."""

    def call(hook: Callable[[], None], args: Any, state: Any, control: Any, **unused: Any) -> None:
        trainer.control = control  # A callback before this one may have returned another.
        hook()

    # Each has a class of its own, as Trainer warns of two callbacks of one class.
    methods = {event: staticmethod(partial(call, hook)) for event, hook in by_event.items()}
    return type("Hooks", (TrainerCallback,), methods)()


class UserCallbacks:
    """Gives the user's callbacks what a plain Trainer would, and is a part of each checkpoint."""

    def __init__(self, plan: RunPlan, step: Step, trainer: "RecipeTrainer") -> None:
        self._plan, self._step, self._trainer = plan, step, trainer
        self._callbacks = [make() for make in callback_makers(plan)]
        self._behind, self._warned = bool(trainer.progress.steps), False
        self._sums: list[float] = []

    def __len__(self) -> int:
        return len(self._callbacks)

    def in_order(self) -> list[TrainerCallback]:
        """The user's callbacks, between ours. Without any of theirs, a step pays nothing."""
        before = hooks(
            self._trainer,
            on_train_begin=self._hand_over_data,
            on_epoch_begin=self._seed,
            on_step_begin=self._seed,
            on_pre_optimizer_step=self._step.release,  # They may call the model.
            on_log=self._step.release,
            on_save=self._before_on_save,
        )
        after = hooks(
            self._trainer,
            on_train_begin=self._catch_up_between_epochs,
            on_epoch_begin=self._catch_up,
            on_save=self._after_on_save,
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
        if not self._behind:
            return
        self._behind = False
        self._trainer.restore()
        # Without this file, `on_save` is still to fire. Any damage to it reads the same.
        with suppress(Exception):
            self.load_state_dict(torch.load(self._after_save, "cpu", weights_only=True))
            self._trainer.progress.save_due = False
        self._trainer.announce_save()

    @property
    def _after_save(self) -> Path:
        """A checkpoint is written before `on_save`, so this adds what that event changed."""
        step = self._trainer.progress.steps
        return Path(self._trainer.args.output_dir, f"checkpoint-{step}", "after_on_save.pt")

    def _weight_sums(self) -> list[float]:
        return [float(weight.detach().sum()) for weight in trainable(self._step.model).values()]

    def _before_on_save(self) -> None:
        self._sums = self._weight_sums()

    def _after_on_save(self) -> None:
        self._agree()
        # If it has changed more than the callbacks, only firing it again can repeat that.
        stopping = self._trainer.control.should_training_stop and not self._trainer.progress.done
        if self._step.group.leads and not stopping and self._sums == self._weight_sums():
            with storage.atomic_path(self._after_save) as scratch:
                torch.save(self.state_dict(), scratch)

    def state_dict(self) -> dict[str, Any]:
        saved, unsaved = [], []
        for callback in self._callbacks:
            saved.append(attributes := dict[str, Any]())
            for name, value in _attributes_of(callback).items():
                try:
                    attributes[name] = _encode(value)
                except (TypeError, RecursionError):
                    unsaved.append(f"{type(callback).__name__}.{name}")
        return {
            "attributes": saved,
            "unsaved": unsaved,
            "log_history": json.dumps(self._trainer.state.log_history, default=str),
            "trainable": list(trainable(self._step.model)),  # A callback may freeze layers.
        }

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        if stored["unsaved"] and not self._warned:
            names, self._warned = ", ".join(stored["unsaved"]), True
            log.warning(f"train.callbacks: no checkpoint can hold {names}, which start anew.")
        self._trainer.state.log_history = json.loads(stored["log_history"])
        trained = set(stored["trainable"])
        for name, weight in self._step.model.named_parameters():
            weight.requires_grad_(name in trained)
        for callback, attributes in zip(self._callbacks, stored["attributes"], strict=True):
            for name, value in attributes.items():  # A frozen dataclass refuses `setattr`.
                object.__setattr__(callback, name, _decode(value, self._trainer.args.device))
