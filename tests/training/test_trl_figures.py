"""`trainer=sft` logs the figures that TRL's own SFTTrainer logs for the same batches."""

from pathlib import Path

import pytest
import torch
import trl
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer

from runner.data.batches import Batches

from support import tiny, trl_on_cpu
from support.interruptions import TRL_FIGURES, stopped
from support.ranks import TWO

SFT = ["trainer=sft", "adapter=none", "train.log_every=2", "train.learning_rate=3e-3"]
SFT += ["optimizer.epsilon=1e-5"]


def logged(rows):
    return [{name: row[name] for name in TRL_FIGURES} for row in rows if "loss" in row]


def trained_by_trl(run, rows, base):
    batches = Batches(run.recipe, [len(rows)])
    order = iter([rows[index] for index in batches.rows(step)] for step in range(batches.steps))

    class InOurOrder(trl.SFTTrainer):
        def training_step(self, model, inputs, count):
            batch = tiny.padded_batch([(row["input_ids"], row["labels"]) for row in next(order)])
            return super().training_step(model, batch, None)

    recipe = run.recipe
    config = trl.SFTConfig(
        "plain",
        max_steps=batches.steps,
        logging_steps=2,
        learning_rate=recipe.train.learning_rate,
        lr_scheduler_type=recipe.train.schedule,
        warmup_steps=recipe.train.warmup_ratio,
        weight_decay=recipe.optimizer.weight_decay,
        adam_epsilon=recipe.optimizer.epsilon,
        **{"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"},
        save_strategy="no",
    )
    trl_on_cpu.install()
    trainer = InOurOrder(
        AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32),
        config,
        train_dataset=Dataset.from_list([{"input_ids": row["input_ids"]} for row in rows]),
        processing_class=AutoTokenizer.from_pretrained(run.model_dir),
    )
    trainer.train()
    return logged(trainer.state.log_history)


@pytest.mark.parametrize(
    "hardware",
    [
        ["hardware.tokens_per_pass=40"],
        ["hardware.tokens_per_pass=40", "hardware.padded=true"],
        pytest.param(TWO, marks=pytest.mark.slow),
    ],
)
def test_the_figures_equal_trls(train, cli, basics, models, hardware):
    run = train(*SFT, *hardware)
    rows = cli("preview", *basics, "--rows=all", "--json").json
    expected = trained_by_trl(run, rows, models("llama"))
    assert expected[-1]["mean_token_accuracy"] > 0
    assert logged(run.metrics) == [pytest.approx(row, abs=1e-5) for row in expected]


def test_the_figures_survive_a_stop_between_two_logs(train):
    stopped(train, 3, *SFT)
    assert logged(train(*SFT).metrics) == logged(train(*SFT, "output_dir=unbroken").metrics)


def test_the_other_trainer_logs_none_of_them(train):
    assert not {name for row in train("trainer=hf").metrics for name in row} & {*TRL_FIGURES}


def test_a_users_metric_keeps_its_name(train):
    Path("mine.py").write_text("def entropy(answer, row):\n    return 7\n")
    steered = ["metrics=[{_target_:mine.entropy}]", "train.best_by=entropy"]
    run = train(*SFT, *steered, "data.max_new_tokens=2")
    assert {row["entropy"] for row in run.metrics if "entropy" in row} == {7}
