"""Callbacks written for plain transformers, and the rest of what the Trainer is given."""

import dataclasses
import json
import re
import subprocess
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments
from trl import SFTConfig

from runner import experiment
from runner.config import trainer_args
from runner.config.compose import compose
from runner.config.user_code import import_target
from runner.data.batches import Batches
from runner.errors import RunFailed
from runner.resolve import resolve
from runner.runs.request import Request
from runner.training import callback_state

from support import tiny
from support.interruptions import assert_unbroken, during_step, stopped

MINE = '''
import collections, dataclasses, json, os, random, shutil, zlib
import numpy as np, torch
from transformers import TrainerCallback

EVENTS = ["on_train_begin", "on_epoch_begin", "on_step_begin", "on_pre_optimizer_step",
          "on_step_end", "on_log", "on_evaluate", "on_save", "on_epoch_end", "on_train_end"]

class Everywhere(TrainerCallback):
    pass

for event in EVENTS:
    setattr(Everywhere, event, lambda self, *a, event=event, **k: self.see(event, *a, **k))

class Watch(Everywhere):
    def see(self, event, args, state, control, logs=None, metrics=None, **more):
        folder = os.path.join(args.output_dir, f"checkpoint-{state.global_step}")
        seen = {
            "step": state.global_step, "epoch": state.epoch, "of": state.max_steps,
            "epochs": state.num_train_epochs, "best": state.best_metric,
            "loss": (logs or metrics or {}).get("loss"),
            "eval_loss": (logs or metrics or {}).get("eval_loss"),
            "saved": event == "on_save" and os.path.isdir(folder),
            "history": len(state.log_history), "loader": len(more["train_dataloader"]),
        }
        with open("seen.jsonl", "a") as file:
            print(json.dumps([event, seen]), file=file)

class Steer(Everywhere):
    """Each event changes its state, and that state changes the weights."""
    def __init__(self):
        self.digest, self.recent = 0, collections.deque(maxlen=3)
        self.counts = collections.Counter()
        self.array, self.tensor = np.zeros(2), torch.zeros(2)

    def see(self, event, args, state, control, model, **more):
        if event == "on_train_begin":
            self.digest = 0
        self.counts[event] += 1
        self.recent.append(event)
        self.array += 1
        self.tensor = self.tensor + 1
        drawn = random.random() if event == "on_step_end" else 0
        self.digest = zlib.crc32(repr([
            self.digest, self.recent, sorted(self.counts.items()), self.array, self.tensor, drawn,
            state.global_step, state.epoch, state.best_metric, state.num_input_tokens_seen,
            len(state.log_history) if event not in ("on_log", "on_train_end") else 0,
        ]).encode()) if "train_loss" not in (more.get("logs") or {}) else self.digest
        if "train_loss" in (more.get("logs") or {}):  # Only a run's last process logs that.
            self.counts[event] -= 1
        elif event != "on_train_end":
            next(p for p in model.parameters() if p.requires_grad).data += self.digest / 2**42

class Ask(Everywhere):
    def __init__(self, flag, event, step, rank=0):
        self.flag, self.when, self.rank = flag, (event, step), rank

    def see(self, event, args, state, control, **more):
        if (event, state.global_step) == self.when and args.process_index == self.rank:
            setattr(control, self.flag, True)

class Generate(TrainerCallback):
    def on_step_end(self, args, state, control, model, processing_class, eval_dataloader, **more):
        model.eval()
        model.generate(**processing_class("fox", return_tensors="pt"), max_new_tokens=2)
        assert model(**next(iter(eval_dataloader))).loss > 0

class Freeze(TrainerCallback):
    frozen = False

    def on_step_end(self, args, state, control, model, **more):
        if state.global_step >= 2 and not self.frozen:
            self.frozen = True
            model.get_base_model().model.layers[0].requires_grad_(False)

@dataclasses.dataclass(slots=True)
class Backs(TrainerCallback):
    saves: int = 0

    def on_save(self, args, state, control, **more):
        self.saves += 1
        name = f"checkpoint-{state.global_step}"
        shutil.copytree(os.path.join(args.output_dir, name), f"copies/{self.saves}-{name}")

@dataclasses.dataclass(frozen=True)
class Frozen(TrainerCallback):
    steps: list = dataclasses.field(default_factory=list)

class Keeps(TrainerCallback):
    def on_train_begin(self, *unused, model, **more):
        self.model = model

class Raises(TrainerCallback):
    def on_save(self, *unused, **more):
        raise ValueError("my mistake")
'''
# 20 rows in steps of 4 make an epoch of 5 steps.
EVERY = ["train.max_steps=12", "train.log_every=2", "train.eval_every=3", "train.save_every=4"]
EVERY += ["merge=false"]


@pytest.fixture(autouse=True)
def mine(here, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("mine.py").write_text(MINE)


def using(*entries):
    return f"train.callbacks=[{','.join(f'{{_target_:{entry}}}' for entry in entries)}]"


def seen():
    """For each event, what was seen each time."""
    events = {}
    for event, state in map(json.loads, Path("seen.jsonl").read_text().splitlines()):
        events.setdefault(event, []).append(state)
    Path("seen.jsonl").unlink()
    return events


@pytest.mark.parametrize("trainer", ["hf", "sft"])
def test_a_callback_sees_what_it_sees_in_a_plain_trainer(train, cli, basics, models, trainer):
    # Rows of one length, as a plain Trainer logs a mean of its batches' means.
    words = [(a, b) for a in tiny.WORDS[1:6] for b in tiny.WORDS[1:6]]
    tiny.write_rows("rows.jsonl", [{"text": f" {a} {b} fox"} for a, b in words])
    run = train(*EVERY, using("mine.Watch"), f"trainer={trainer}", "adapter=all_linear")
    ours = seen()

    rows, held_out = (
        [(row["input_ids"], row["labels"]) for row in cli("preview", *basics, *side).json]
        for side in (["--rows=all", "--json"], ["--rows=all", "--json", "--held-out"])
    )
    batches = Batches(run.recipe, [len(rows)])
    order = iter([rows[index] for index in batches.rows(step)] for step in range(15))
    model = AutoModelForCausalLM.from_pretrained(models("llama"))
    torch.manual_seed(42)
    model = get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    arguments = TrainingArguments(
        "plain", per_device_train_batch_size=4, max_steps=12, learning_rate=1e-2, logging_steps=2,
        eval_strategy="steps", eval_steps=3, save_steps=4, eval_on_start=True, use_cpu=True,
        metric_for_best_model="eval_loss", remove_unused_columns=False, label_names=["labels"],
    )  # fmt: skip

    class Plain(Trainer):
        def training_step(self, model, inputs, count):
            return super().training_step(model, tiny.padded_batch(next(order)), count)

    watch = import_target("mine.Watch")()
    Plain(model, arguments, tiny.padded_batch, rows, held_out, callbacks=[watch]).train()
    plain = seen()
    assert ours.keys() == plain.keys()
    for event, states in plain.items():
        assert ours[event] == [pytest.approx(state, abs=2e-4) for state in states], event
    assert [state["saved"] for state in ours["on_save"]] == [True] * 3


@pytest.mark.parametrize("step", [1, 3, 4, 5, 10, 12])
@pytest.mark.sampled(2)
def test_a_callbacks_state_survives_a_stop_at_any_step(train, step):
    settings = [*EVERY, using("mine.Steer")]
    stopped(train, step, *settings)
    assert_unbroken(train(*settings), train(*settings, "output_dir=unbroken"))


def test_a_crash_and_a_pause_are_unseen_too(train, basics):
    settings = [*EVERY, using("mine.Steer"), "trainer=sft"]
    with during_step(7, lambda _: 1 / 0), pytest.raises(RunFailed):
        train(*settings)
    paused = experiment.run(compose([*basics, *settings]).recipe, Request(pause_at=7 / 12))
    assert (paused.summary.status, paused.summary.resumed_from) == ("paused", 4)
    unbroken = train(*settings, "output_dir=unbroken")
    tiny.assert_same_weights(train(*settings), unbroken)
    assert tiny.losses(unbroken) != tiny.losses(train(*EVERY))


@pytest.mark.parametrize(
    ("event", "step"),
    [("on_step_end", 7), ("on_log", 2), ("on_evaluate", 3), ("on_save", 4), ("on_epoch_end", 5)],
)
@pytest.mark.sampled(2)
def test_a_callback_can_stop_the_run_which_then_finishes(train, cli, event, step):
    stop = using(f"mine.Ask,flag:should_training_stop,event:{event},step:{step}")
    run = train(*EVERY, stop, "merge=true")
    summary, last = run.summary, {k: v for row in run.metrics for k, v in row.items()}
    assert (summary.status, summary.steps, summary.stopped_early) == ("finished", step, True)
    assert (last["step"], last["loss"]) == (step, summary.train_loss)
    scored = cli("eval", run.id, "--json").json[-1]["eval_loss"]
    assert summary.eval_loss == last["eval_loss"] == pytest.approx(scored, abs=1e-5)
    stopped(train, step, *EVERY, stop, "output_dir=outputs", "seed=1")
    assert train(*EVERY, stop, "seed=1").summary.steps == step


def test_a_callback_can_ask_to_log_evaluate_save_and_end_an_epoch(train):
    asks = [
        f"mine.Ask,flag:should_{what},event:on_step_end,step:1"
        for what in ("log", "evaluate", "save", "epoch_stop")
    ]
    run = train(*EVERY, using(*asks, "mine.Watch"))
    assert run.metrics[1].keys() >= {"loss", "eval_loss"}
    events = seen()
    assert [state["step"] for state in events["on_save"]] == [1, 4, 8, 11]
    assert [(state["step"], state["epoch"]) for state in events["on_epoch_end"]] == [
        (1, 0.2),
        (6, 2),
        (11, 3),
    ]


def test_a_stop_on_one_rank_stops_all(train):
    stop = using("mine.Ask,flag:should_training_stop,event:on_evaluate,step:3,rank:1")
    assert train(*EVERY, stop, "hardware.devices=2").summary.steps == 3


@pytest.mark.parametrize("trainer", ["hf", "sft"])
def test_early_stopping_stops_where_patience_does_also_after_a_resume(train, trainer):
    settings = ["adapter=none", "train.max_steps=80", "train.eval_every=2", "train.keep_best=true"]
    reference = train(*settings, "train.patience=3", "output_dir=patience")
    early = using("transformers.EarlyStoppingCallback,early_stopping_patience:3")
    stopped(train, reference.summary.best_step + 3, *settings, early, f"trainer={trainer}")
    run = train(*settings, early, f"trainer={trainer}")
    assert run.summary.stopped_early
    assert_unbroken(run, reference)


def test_a_callback_can_use_the_model_and_leaves_the_training_alone(train):
    noisy = ["adapter.dropout=0.2", "hardware.precision=bf16", "train.max_steps=3"]
    assert_unbroken(train(*noisy, using("mine.Generate")), train(*noisy))


@pytest.mark.slow
def test_frozen_layers_stay_frozen_after_a_resume_and_on_two_ranks(train):
    settings = [using("mine.Freeze"), "train.keep_best=true", "optimizer.epsilon=1e-5"]
    unbroken = train(*settings, "output_dir=unbroken")
    assert tiny.losses(unbroken) != tiny.losses(train(*settings[1:], "output_dir=plain"))
    stopped(train, 4, *settings)
    assert_unbroken(train(*settings), unbroken)
    tiny.assert_same_weights(
        train(*settings, "output_dir=two", "hardware.devices=2"), unbroken, 1e-4
    )


def test_a_finished_on_save_is_not_repeated_after_a_crash(train):
    settings = [*EVERY, using("mine.Backs", "mine.Frozen")]
    with during_step(6, lambda _: 1 / 0), pytest.raises(RunFailed):
        train(*settings)
    assert train(*settings).summary.resumed_from == 4
    copies = sorted(path.name for path in Path("copies").iterdir())
    assert copies == ["1-checkpoint-4", "2-checkpoint-8", "3-checkpoint-12"]


@pytest.mark.parametrize(
    "value",
    [
        {"a": [1, (2.5, None), {"b"}], 3: b"c"},
        deque([1, 2], maxlen=2),
        defaultdict(list, a=[Counter("aab")]),
        OrderedDict(b=torch.ones(2), a=np.arange(3)[::-1]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_attributes_come_back_as_they_were(value):
    torch.save(callback_state.encode(value), "saved.pt")
    assert repr(callback_state.decode(torch.load("saved.pt", weights_only=True), "cpu")) == repr(
        value
    )


def test_what_no_checkpoint_can_hold_is_named(train, cli, basics):
    stopped(train, 2, using("mine.Keeps"))
    assert cli(*basics, using("mine.Keeps")).err.count("can hold Keeps.model") == 1


def test_its_code_and_the_intervals_count_in_the_id(basics):
    def id_of(*more):
        return resolve(compose([*basics, using("own.hooks.Watch"), *more]).recipe).id

    Path("own").mkdir()
    Path("own/hooks.py").write_text(
        "from . import helper\nfrom mine import Watch\nraise SystemExit"
    )
    Path("own/helper.py").write_text("import torch")
    ids = [id_of(), *(id_of(f"train.{what}_every=7") for what in ("log", "eval", "save"))]
    for file in map(Path, ["own/hooks.py", "own/helper.py", "mine.py"]):
        file.write_text(file.read_text() + "\nchanged = True\n")
        ids.append(id_of())
    Path("own/unused.py").write_text("changed = True")
    assert (len(set(ids)), id_of()) == (7, ids[-1])


def test_an_edit_takes_effect_in_the_same_process(train):
    for step in (2, 3):
        Path("short.py").write_text(
            "from mine import Ask\nclass Stop(Ask):\n    def __init__(self):\n"
            f"        super().__init__('should_training_stop', 'on_step_end', {step})\n"
        )
        assert train(using("short.Stop")).summary.steps == step


@pytest.mark.slow
def test_the_console_script_finds_the_module_and_a_finished_run_needs_no_torch(basics):
    script = "import sys; sys.path.pop(0); from runner.cli.main import main; status = main(); "
    script += "print('torch' in sys.modules); sys.exit(status)"
    command = [sys.executable, "-c", script, *basics, using("mine.Watch")]
    assert [subprocess.check_output(command).split()[-1] for _ in "ab"] == [b"True", b"False"]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("Watch", "{_target_: module.Class}"),
        ("yours.Watch", "there is no module yours"),
        ("mine.Wach", "Did you mean Watch?"),
        ("mine.Ask,flga:x", "missing a required argument: 'flag'"),
        ("os.system,command:ls", "no subclass of transformers.TrainerCallback"),
        ("broken.Watch", "broken.py:2: invalid syntax"),
        ("failing.Watch", "ModuleNotFoundError: No module named 'absent'"),
        ("transformers.EarlyStoppingCallback", "needs held-out rows"),
    ],
)
def test_a_mistake_is_named_before_the_model_loads(cli, basics, entry, message):
    Path("broken.py").write_text("\nclass class")
    Path("failing.py").write_text("import absent")
    answer = cli(*basics, using(entry), "data.holdout=0")
    assert (answer.status, message in answer.err) == (2, True), answer.err
    assert not Path("outputs/run").exists()


def test_an_error_in_a_callback_fails_the_run_and_keeps_its_checkpoint(cli, basics):
    answer = cli(*basics, using("mine.Raises"), "train.save_every=2")
    assert (answer.status, "ValueError: my mistake" in answer.err) == (1, True)
    assert len(list(Path("outputs").glob("run/*/checkpoints/checkpoint-2"))) == 1


def test_every_argument_works_or_is_refused_with_what_to_use():
    names = [field.name for field in dataclasses.fields(SFTConfig)]
    assert {name for name in names if trainer_args.has_effect(name, False, False)} == {
        "full_determinism",
        "log_level",
        "log_level_replica",
        "log_on_each_node",
        "debug",
    }
    for name in ("ddp_timeout", "prediction_loss_only", "torch_empty_cache_steps", "pad_token"):
        assert re.search(
            r"no effect .*; use (hardware|train)\.\w+", trainer_args.no_effect_message(name)
        )


def test_an_argument_that_would_change_nothing_is_refused(cli, basics):
    idle = ["trainer=sft", "train.args.activation_offloading=true", "train.args.eos_token='<s>'"]
    answer = cli(*basics, *idle)
    assert (answer.status, Path("outputs").exists()) == (2, False)
    assert re.search("activation_offloading .*use hardware.gradient_checkpointing", answer.err)
    assert re.search("eos_token .*use data.template", answer.err)


def test_the_other_arguments_have_their_effect(cli, basics, monkeypatch):
    modes = []
    monkeypatch.setattr(
        "torch.utils.checkpoint.CheckpointFunction.apply",
        lambda *a: modes.append(1) or a[0](*a[2:]),
    )
    settings = [
        "hardware.gradient_checkpointing=true",
        "train.args.include_num_input_tokens_seen=all",
    ]
    settings += ["train.args.gradient_checkpointing_kwargs={use_reentrant:true}"]
    Path("count.py").write_text(
        "from transformers import TrainerCallback\nclass Count(TrainerCallback):\n"
        "    def on_log(self, *unused, logs, **more):\n"
        "        open('tokens', 'w').write(str(logs['num_input_tokens_seen']))\n"
    )
    answer = cli(*basics, *settings, using("count.Count"), "--json")
    assert "no effect" not in answer.err
    assert (bool(modes), int(Path("tokens").read_text())) == (True, answer.json["tokens_seen"])
