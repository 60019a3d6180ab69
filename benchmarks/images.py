"""Training on images: the first loss against plain transformers, speed against TRL, and memory.

python benchmarks/images.py rows.parquet [--parts loss speed memory kill] [--epochs 4]

Each row has an `image` with its bytes, a `question` and an `answer`. `loss` and `speed` use
SmolVLM, and need torchvision, as `make test-vision` installs it. The others use a tiny model.
"""

import argparse
import io
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from measuring import ROOT, measure
from PIL import Image

sys.path.append(str(ROOT / "tests"))

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
SMOLVLM = ["model=smolvlm", "model.processor_args.do_image_splitting=false"]
LORA = ["adapter=all_linear", "adapter.rank=16", "adapter.alpha=32", "train.batch_size=8"]
TRAINING = ["train.learning_rate=5e-4", "train.log_every=1", "data.holdout=0", "tracker=none"]


def chats_of(rows: Path) -> list[dict[str, Any]]:
    def turn(role: str, *parts: dict[str, str]) -> list[dict[str, Any]]:
        return [{"role": role, "content": list(parts)}]

    return [
        {
            "images": [Image.open(io.BytesIO(row.image["bytes"])).convert("RGB")],
            "prompt": turn("user", {"type": "image"}, {"type": "text", "text": row.question}),
            "completion": turn("assistant", {"type": "text", "text": str(row.answer)}),
        }
        for row in pd.read_parquet(rows).itertuples()
    ]


def plain_model() -> tuple[Any, Any]:
    import torch
    from transformers import AutoModelForImageTextToText, AutoProcessor

    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    return model, AutoProcessor.from_pretrained(MODEL, do_image_splitting=False)


def arguments_for(folder: Path, *overrides: str) -> list[str]:
    return ["-m", "runner", *LORA, *TRAINING, f"output_dir={folder}", "merge=false", *overrides]


def train(folder: Path, *overrides: str) -> tuple[Any, Any]:
    """Returns the run that the command line trains, with the process's time and memory."""
    from runner.runs.folder import list_runs

    before = {run.path for run in list_runs(folder) if run.is_finished}
    measured = measure(*arguments_for(folder, *overrides))
    (run,) = (run for run in list_runs(folder) if run.path not in before)
    return run, measured


def first_loss(rows: Path, scratch: Path) -> None:
    import torch

    pd.read_parquet(rows).head(8).to_parquet(first := scratch / "first.parquet")
    model, processor = plain_model()
    total = tokens = 0
    for chat in chats_of(first):
        prompt = processor.apply_chat_template(chat["prompt"], add_generation_prompt=True)
        whole = processor.apply_chat_template(chat["prompt"] + chat["completion"]).rstrip("\n")
        start = len(processor(text=prompt, images=chat["images"]).input_ids[0])
        inputs = processor(text=whole, images=chat["images"], return_tensors="pt")
        labels = inputs.input_ids.clone()
        labels[:, :start] = -100
        with torch.no_grad():
            total += model(**inputs, labels=labels).loss.item() * (labels.shape[1] - start)
        tokens += labels.shape[1] - start
    for seed, name in enumerate(["the tower", "the cache"]):
        settings = [f"data.train={first}", "train.max_steps=2", f"seed={seed}"]
        run, _ = train(scratch / "loss", *SMOLVLM, *settings)
        loss = next(row["loss"] for row in run.metrics if "loss" in row)
        print(f"first loss from {name}: {loss:.7f}, {abs(loss - total / tokens):.1e} from plain")


def train_with_trl(rows: Path, epochs: int, folder: Path) -> None:
    """Trains the same adapter with SFTTrainer, without its default gradient checkpointing."""
    from datasets import Dataset
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    from support import trl_on_cpu

    trl_on_cpu.install()
    model, processor = plain_model()
    settings = SFTConfig(
        str(folder),
        per_device_train_batch_size=8,
        num_train_epochs=epochs,
        learning_rate=5e-4,
        gradient_checkpointing=False,
        bf16=False,
        use_cpu=True,
        max_length=None,
        save_strategy="no",
        report_to="none",
    )
    adapter = LoraConfig(r=16, lora_alpha=32, target_modules=r".*text_model.*_proj")
    data = Dataset.from_list(chats_of(rows))
    trainer = SFTTrainer(
        model, settings, train_dataset=data, processing_class=processor, peft_config=adapter
    )
    start = time.perf_counter()
    trainer.train()
    print(json.dumps([time.perf_counter() - start, trainer.model.get_nb_trainable_parameters()[0]]))


def speed(rows: Path, epochs: int, scratch: Path) -> None:
    run, ours = train(scratch / "speed", *SMOLVLM, f"data.train={rows}", f"train.epochs={epochs}")
    seconds = run.summary.training_seconds
    print(f"runner: {seconds:.0f} s of steps, {ours.seconds:.0f} s in all, {ours.peak_gb:.2f} GB")
    trl = measure(__file__, rows, "--epochs", epochs, "--as-trl")
    its_seconds, parameters = json.loads(trl.output.splitlines()[-1])
    assert parameters == run.summary.trainable_parameters
    print(f"TRL: {its_seconds:.0f} s of steps, {trl.seconds:.0f} s in all, {trl.peak_gb:.2f} GB")
    print(f"ratio: {its_seconds / seconds:.2f} in steps, {trl.seconds / ours.seconds:.2f} in all")


def noise_folder(folder: Path, images: int) -> Path:
    """Writes JPEG files of about 40 kB, which take 200 kB once they are decoded."""
    generator = np.random.default_rng(0)
    for number in range(images):
        file = folder / f"label{number % 4}" / f"{number}.jpg"
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(generator.integers(256, size=(256, 256, 3), dtype=np.uint8)).save(file)
    return folder


def as_parquet(folder: Path) -> Path:
    import pyarrow as pa
    import pyarrow.parquet as pq

    files = sorted(folder.glob("*/*.jpg"))
    rows = [{"image": {"bytes": file.read_bytes()}, "label": file.parent.name} for file in files]
    pq.write_table(
        pa.Table.from_pylist(rows), path := folder.with_suffix(".parquet"), row_group_size=100
    )
    return path


def prepare_tiny(scratch: Path, sizes: list[int]) -> None:
    from support import vision

    vision.save_model("idefics3", scratch / "tiny")
    for images in sizes:
        as_parquet(noise_folder(scratch / f"images{images}", images))


def tiny_settings(scratch: Path, *sizes: int) -> list[str]:
    """Writes a tiny model and its data in another process, so that this one stays small."""
    measure(__file__, scratch, "--prepare", *sizes)
    return [f"model.source={scratch / 'tiny'}", "model.processor_args.do_image_splitting=false"]


def memory(scratch: Path) -> None:
    settings = [*tiny_settings(scratch, 1000, 10_000), "train.batch_size=64", "train.epochs=2"]
    for suffix in ("", ".parquet"):
        for images in (1000, 10_000):
            data = f"data.train={scratch}/images{images}{suffix}"
            _, ours = train(
                scratch / f"memory{images}{suffix}", *settings, data, "data.holdout=0.05"
            )
            source = suffix or "folder"
            print(f"{images:,} images, {source}: {ours.peak_gb:.3f} GB, {ours.seconds:.0f} s")


def kill(scratch: Path) -> None:
    settings = [*tiny_settings(scratch, 300), f"data.train={scratch}/images300", "train.epochs=3"]
    settings += ["train.save_every=5", "adapter.dropout=0.1"]
    unbroken, _ = train(scratch / "unbroken", *settings)
    folder = scratch / "killed"
    for step in (5, 20, 45, 80):
        command = [sys.executable, *arguments_for(folder, *settings)]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
            while process.poll() is None and not any(folder.glob(f"*/*/checkpoints/*-{step}")):
                time.sleep(0.005)
            time.sleep(random.random() / 10)
            process.kill()
        print(f"after step {step}: exit status {process.returncode}")
    killed, _ = train(folder, *settings)
    files = (run.adapter_dir / "adapter_model.safetensors" for run in (unbroken, killed))
    print(
        "the weights are those of an unbroken run:", len({file.read_bytes() for file in files}) == 1
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=Path)
    parts = ["memory", "kill", "speed", "loss"]
    parser.add_argument("--parts", nargs="+", default=parts, choices=parts)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--as-trl", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--prepare", nargs="+", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    rows = options.rows.absolute()
    if options.prepare:
        prepare_tiny(rows, options.prepare)
        return
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        if options.as_trl:
            train_with_trl(rows, options.epochs, scratch)
            return
        if "memory" in options.parts:
            memory(scratch)
        if "kill" in options.parts:
            kill(scratch)
        if "speed" in options.parts:
            speed(rows, options.epochs, scratch)
        if "loss" in options.parts:
            first_loss(rows, scratch)


if __name__ == "__main__":
    main()
