"""Continues a numeric series: the median of several samples, on the series' own scale."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from runner.config.sources import Series
from runner.data.rows import Prompt
from runner.data.series import SeriesCodec
from runner.errors import UserError
from runner.evaluation.generation import Generator
from runner.model.loading import LoadedModel
from runner.runs import storage


@dataclass
class Forecaster:
    loaded: LoadedModel
    settings: Series
    samples: int
    seed: int

    def __post_init__(self) -> None:
        self._codec, tokenizer = SeriesCodec(self.settings), self.loaded.tokenizer
        # Only bins may be drawn: no word, no gap and no end of text.
        self._bins = torch.tensor(tokenizer.convert_tokens_to_ids(self._codec.tokens[:-1]))
        pair = self.settings.separator.join(self._codec.tokens[:2])
        self._between = tokenizer(pair, add_special_tokens=False).input_ids[1:-1]

    @torch.no_grad()
    def forecast(self, values: list[float], horizon: int) -> list[float]:
        history, model = values[-self.settings.history :], self.loaded.model
        scale = self._codec.scale(history)
        text = self.settings.separator.join(self._codec.to_tokens(history, scale))
        prompt = Generator(self.loaded).encode(Prompt.of(text)) + self._between
        generator = torch.Generator().manual_seed(self.seed)
        ids, cache, drawn = torch.tensor([prompt]), None, []
        for _ in range(horizon):
            output = model(input_ids=ids.to(model.device), past_key_values=cache, use_cache=True)
            chances = output.logits[:, -1].float().cpu()[:, self._bins].softmax(-1)
            if cache is None:  # The history is computed once, for all samples.
                output.past_key_values.batch_repeat_interleave(self.samples)
            bins = torch.multinomial(chances.expand(self.samples, -1), 1, generator=generator)
            between = torch.tensor([self._between], dtype=torch.long).expand(self.samples, -1)
            ids, cache = torch.cat([self._bins[bins], between], 1), output.past_key_values
            drawn.append(self._codec.to_values(bins[:, 0].tolist(), scale))
        return np.median(drawn, axis=1).tolist()

    def backtest(self, values: list[float], horizon: int, windows: int) -> dict[str, float]:
        """Mean absolute errors over the last horizons, beside that of repeating the last value."""
        if len(values) < self.settings.history + windows * horizon:
            raise UserError(f"--backtest: the series is too short for {windows} horizons.")
        ours, naive = [], []
        for end in range(len(values) - windows * horizon, len(values), horizon):
            truth = np.array(values[end : end + horizon])
            last = next(value for value in reversed(values[:end]) if not math.isnan(value))
            ours.append(np.abs(truth - self.forecast(values[:end], horizon)))
            naive.append(np.abs(truth - last))
        return {
            "mean_absolute_error": float(np.nanmean(ours)),
            "last_value_error": float(np.nanmean(naive)),
        }


def plot(path: Path, history: list[list[float]], forecasts: list[list[float]]) -> None:
    from matplotlib.figure import Figure

    figure: Any = Figure(figsize=(8, 3 * len(history)), layout="constrained")
    for axes, past, future in zip(
        figure.subplots(len(history), squeeze=False)[:, 0], history, forecasts, strict=True
    ):
        axes.plot(range(1 - len(past), 1), past, label="history")
        axes.plot(range(len(future) + 1), [past[-1], *future], marker=".", label="forecast")
        axes.set_xlabel("steps after the last value")
        axes.legend()
    with storage.atomic_path(path) as scratch:
        figure.savefig(scratch, format=path.suffix[1:])
