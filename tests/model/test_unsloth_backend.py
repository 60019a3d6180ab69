"""The real Unsloth against plain transformers. `make test-unsloth` runs it with or without a GPU.

Each run has a process of its own, as Unsloth must be imported before transformers.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from runner.config.machine import gpus
from runner.runs.folder import open_run

from support import tiny
from support.reloading import assert_reloads

pytestmark = [pytest.mark.gpu, pytest.mark.unsloth]
# Triton's interpreter is slow, so rows are a few tokens long. It also has no bf16 products.
ROWS = [{"text": " ".join(tiny.WORDS[start:][: 2 + start % 3])} for start in range(8)]
SETTINGS = [
    *("data.train=rows.jsonl", "data.holdout=0.25", "tracker=none", "hardware.device=cuda"),
    *("adapter=all_linear", "train.batch_size=2", "train.max_steps=3", "train.log_every=1"),
    "train.learning_rate=1e-2",
]
# Runs the command, and notes what the model is like as each step begins.
WATCHED = """
import json, signal, sys
from runner.model.unsloth_import import import_unsloth
import_unsloth()
from runner.cli.main import main
from runner.engine.engine import Engine

real, stop_at = Engine.gradients, int(sys.argv[1])

def gradients(self, rows, step, backward):
    model, result = self.model, real(self, rows, step, backward)
    with open("watched.jsonl", "a") as file:
        print(json.dumps({
            "rows": [row.input_ids.tolist() for group in rows for row in group.rows],
            "trained": sorted({str(p.dtype) for p in model.parameters() if p.requires_grad}),
            "checkpointing": bool(model.get_base_model().model.gradient_checkpointing),
            "four_bits": any(p.dtype.itemsize == 1 for p in model.parameters()),
        }), file=file)
    if step + 1 == stop_at:
        signal.raise_signal(signal.SIGINT)
    return result

Engine.gradients = gradients
sys.exit(main(sys.argv[2:]))
"""


def unsloth(*settings, stop_at=0):
    """Trains in a new process, and returns the run (None if interrupted) and its steps so far."""
    command = [sys.executable, "-c", WATCHED, str(stop_at), *settings, "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == (130 if stop_at else 0), done.stderr[-3000:]
    steps = [json.loads(line) for line in Path("watched.jsonl").read_text().splitlines()]
    return None if stop_at else open_run(json.loads(done.stdout.splitlines()[-1])["id"]), steps


def files_in(folder):
    return {str(file): file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


SIMULATED = "SIMULATED_GPU" in os.environ
NEEDS_CUDA = pytest.mark.skipif(SIMULATED, reason="its 4-bit kernels need a real GPU")


@pytest.mark.parametrize(
    ("trainer", "quantization", "kind"),
    [
        ("hf", "none", "llama"),
        ("sft", "none", "qwen3"),
        pytest.param("hf", "nf4", "llama", marks=NEEDS_CUDA),
    ],
)
def test_it_sees_the_rows_and_the_first_loss_of_plain_transformers(
    cli, models, trainer, quantization, kind
):
    from runner.data.batches import Batches

    tiny.write_rows("rows.jsonl", ROWS)
    # Unsloth would take this name as a wish for 16 bits.
    base = shutil.copytree(models(kind), "base-bf16")
    settings = [*SETTINGS, f"model.source={base}", f"trainer={trainer}"]
    settings += [f"hardware.quantization={quantization}"]
    run, steps = unsloth(*settings, "hardware.backend=unsloth")
    plain = open_run(cli(*settings, "--json").json["id"])

    rows = [row["input_ids"] for row in cli("preview", *settings, "--rows=all", "--json").json]
    plan = Batches(plain.recipe, [len(rows)])
    planned = [[rows[index] for index in plan.rows(step)] for step in range(3)]
    assert [step["rows"] for step in steps] == planned
    assert run.summary.tokens_seen == plain.summary.tokens_seen
    assert tiny.losses(run)[0] == pytest.approx(tiny.losses(plain)[0], abs=0.02)
    assert tiny.losses(run, "learning_rate") == tiny.losses(plain, "learning_rate")
    assert {step["four_bits"] for step in steps} == {quantization == "nf4"}
    assert run.summary.exports.keys() == {"adapter", "model"}
    assert_reloads(run, base, 0.2)
    config = json.loads((run.adapter_dir / "adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == str(Path(base).absolute())


def test_rows_beyond_the_context_keep_their_positions(cli):
    model = tiny.new_model("llama")
    model.config.max_position_embeddings = 4
    for layer in model.model.layers:  # Sharp attention, so that positions matter.
        layer.self_attn.q_proj.weight.data *= 8
    model.save_pretrained("short")
    tiny.tokenizer().save_pretrained("short")
    tiny.write_rows("rows.jsonl", [{"text": " ".join(tiny.WORDS)}])
    settings = [*SETTINGS, "model.source=short", "data.max_length=16", "data.holdout=0"]
    settings += ["train.max_steps=1", "merge=false"]
    run, _ = unsloth(*settings, "hardware.backend=unsloth")
    assert run.summary.train_loss == pytest.approx(
        cli(*settings, "--json").json["train_loss"], abs=0.02
    )


def test_timeseries_llama2_7b_trains_resumes_and_exports(here, models):
    base = shutil.copytree(models("untied"), "base")
    Path("series.csv").write_text("value\n" + "\n".join(str(step % 5) for step in range(40)))
    settings = ["recipe=timeseries_llama2_7b", f"model.source={base}", "data.train=series.csv"]
    settings += ["data.series.history=3", "data.series.horizon=1", "data.series.bins=20"]
    settings += ["train.batch_size=2", "train.max_steps=2", "tracker=none"]
    settings += ["train.learning_rate=1e-2"]
    settings += ["samples.prompts=[fox]", "samples.max_new_tokens=2"]
    before, beside = files_in(base), set(here.iterdir())
    unsloth(*settings, stop_at=1)
    run, steps = unsloth(*settings)

    assert (run.summary.resumed_from, run.summary.steps) == (1, 2)
    assert run.recipe.hardware.precision == ("bf16" if gpus()[0].has_bf16 else "fp16")
    assert [(step["checkpointing"], step["trained"]) for step in steps] == [
        (True, [str(torch.float32)])
    ] * 2
    assert run.summary.exports.keys() == {"adapter", "model"}
    assert_reloads(run, base, 0.2)
    assert files_in(base) == before
    assert {path.name for path in set(here.iterdir()) - beside} == {"outputs", "watched.jsonl"}


def error_of(*settings):
    command = [sys.executable, "-m", "runner", *SETTINGS, "hardware.backend=unsloth", *settings]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode
    assert "Traceback" not in done.stderr
    return done.stderr.splitlines()[-1]


def test_its_errors_are_short(here):
    tiny.new_model("llama").save_pretrained("damaged")
    tiny.tokenizer().save_pretrained("damaged")
    Path("damaged/model.safetensors").write_bytes(b"cut off")
    assert error_of("model.source=damaged").startswith("Error: Unsloth: ")


@pytest.mark.skipif(not SIMULATED, reason="needs a machine without its 4-bit kernels")
def test_nf4_never_becomes_16_bits(here, models):
    error = error_of(f"model.source={models('llama')}", "hardware.quantization=nf4")
    assert "did not load the model in 4 bits" in error


@pytest.mark.parametrize("objective", ["dpo", "grpo"])
def test_pairs_and_samples_give_the_losses_of_plain_transformers(cli, models, objective):
    words = zip(tiny.WORDS[:4], tiny.WORDS[4:], tiny.WORDS[8:], strict=False)
    tiny.write_rows("rows.jsonl", [{"prompt": a, "chosen": b, "rejected": c} for a, b, c in words])
    Path("own.py").write_text("def first(answer, row):\n    return sum(answer.encode())\n")
    settings = [*SETTINGS, f"model.source={models('llama')}", f"objective={objective}"]
    settings += ["data.template=plain", "train.max_steps=2", "merge=false"]
    if objective == "grpo":
        settings += ["objective.rewards={_target_:own.first}", "objective.samples=2"]
        settings += ["objective.max_new_tokens=2", "objective.temperature=3", "objective.beta=0.1"]
    run, _ = unsloth(*settings, "hardware.backend=unsloth")
    plain = open_run(cli(*settings, "--json").json["id"])
    assert run.summary.initial_scores == pytest.approx(plain.summary.initial_scores, rel=0.02)
    assert tiny.losses(run)[0] == pytest.approx(tiny.losses(plain)[0], abs=0.02)
    assert min(tiny.losses(run, "grad_norm")) > 0
