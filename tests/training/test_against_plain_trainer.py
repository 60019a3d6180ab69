"""A run's losses equal those of transformers' own `Trainer` on the same batches."""

import math

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

from runner.data.batches import Batches

from support import tiny


@pytest.mark.parametrize(("adapter", "schedule"), [("none", "cosine"), ("all_linear", "linear")])
def test_losses_are_those_of_a_plain_trainer_on_the_same_batches(
    train, cli, basics, models, adapter, schedule
):
    settings = [
        f"adapter={adapter}",
        f"train.schedule={schedule}",
        "train.warmup_ratio=0.25",
        "train.max_steps=8",
    ]
    settings += [
        "optimizer.weight_decay=0.1",
        "hardware.tokens_per_pass=70",
        "train.learning_rate=3e-3",
    ]
    run = train(*settings)
    rows, held_out = (
        [
            (row["input_ids"], row["labels"])
            for row in cli("preview", *basics, "--rows=all", "--json", *side).json
        ]
        for side in ([], ["--held-out"])
    )
    plan = Batches(run.recipe, [len(rows)])
    order = [rows[index] for step in range(8) for index in plan.rows(step)]

    model = AutoModelForCausalLM.from_pretrained(models("llama"))
    assert run.summary.initial_eval_loss == pytest.approx(
        model(**tiny.padded_batch(held_out)).loss.item(), abs=1e-5
    )
    if adapter != "none":
        torch.manual_seed(42)
        model = get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    arguments = TrainingArguments(
        "plain", per_device_train_batch_size=4, max_steps=8, learning_rate=3e-3, warmup_steps=2,
        lr_scheduler_type=schedule, weight_decay=0.1, logging_steps=1, save_strategy="no",
        train_sampling_strategy="sequential", remove_unused_columns=False, use_cpu=True,
    )  # fmt: skip
    trainer = Trainer(model, arguments, tiny.padded_batch, order)
    trainer.train()

    for name in ("loss", "grad_norm", "learning_rate"):
        assert tiny.losses(run, name) == pytest.approx(
            [row[name] for row in trainer.state.log_history[:8]], rel=2e-4
        )
    summary, final = run.summary, model.eval()(**tiny.padded_batch(held_out)).loss.item()
    assert summary.eval_loss == pytest.approx(final, abs=1e-4)
    assert summary.tokens_seen == sum(len(ids) for ids, _ in order)
    assert summary.trained_tokens == sum(label >= 0 for _, labels in order for label in labels)
    answers = [[label for label in labels if label >= 0] for _, labels in held_out]
    text = "".join(tiny.tokenizer().batch_decode(answers, skip_special_tokens=True))
    bits = final * sum(map(len, answers)) / math.log(2)
    assert summary.eval_bits_per_byte == pytest.approx(bits / len(text.encode()), abs=1e-4)
