"""Continues numeric series with a model: a median and a band, on each series' own scale."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from runner.config.sources import Series
from runner.data.rows.row import Prompt
from runner.data.templates import first_ids
from runner.generation.answer_cache import AnswerCache
from runner.generation.decoder import Decoder
from runner.generation.generator import Generator
from runner.generation.sampling import Draft
from runner.model.loader import LoadedModel
from runner.runs.summary import Rows
from runner.scoring.sets import HeldOutSet
from runner.series.backtests import QUANTILES, forecast_rows
from runner.series.codec import SeriesCodec

# A sample's distribution at one step is kept as so many values of equal chance.
_LEVELS = (np.arange(200) + 0.5) / 200
_PATHS_AT_A_TIME = 512
_SAMPLES_FOR_SCORES = 8


@dataclass(eq=False)
class _Sample(Draft):
    shares: Sequence[float] = ()
    """For each step, the quantile that it takes."""
    bins: list[list[int]] = field(default_factory=list)
    """For each step, the bin that it took, and then those of `_LEVELS`."""


class Forecaster:
    """Samples paths, and pools at each step all that they could have drawn, not just what they did.

    The paths' draws are spread evenly over each step's chances. So a few paths do the work of many.
    """

    def __init__(self, loaded: LoadedModel, settings: Series, samples: int, seed: int = 0) -> None:
        self._settings, self._samples, self._seed = settings, samples, seed
        self._codec, tokenizer = SeriesCodec(settings), loaded.tokenizer
        self._encode = Generator(replace(loaded, chat=False)).encode
        self._first = [] if first_ids(tokenizer) else first_ids(tokenizer, settings.bos)
        self._decoder = Decoder(loaded.model, loaded.hardware)
        # Only bins may be drawn: no word, no gap and no end of text.
        self._ids = tokenizer.convert_tokens_to_ids(self._codec.tokens[:-1])
        self._columns = torch.tensor(self._ids, device=loaded.model.device)
        pair = settings.separator.join(self._codec.tokens[:2])
        self._between = tokenizer(pair, add_special_tokens=False).input_ids[1:-1]

    def forecast(self, pasts: Sequence[ArrayLike], horizon: int, title: str = "") -> np.ndarray:
        """By past, step and quantile: the band's low end, the median and its high end."""
        found, size = list[np.ndarray](), max(1, _PATHS_AT_A_TIME // self._samples)
        progress = AnswerCache(title, len(pasts), task="forecasting")
        for first in range(0, len(pasts), size):
            found += list(self._quantiles(pasts[first : first + size], horizon))
            progress.add({row: [] for row in range(first, len(found))})
        return np.reshape(found, (len(pasts), horizon, len(QUANTILES)))

    def _quantiles(self, pasts: Sequence[ArrayLike], horizon: int) -> np.ndarray:
        history, samples = self._settings.history, self._samples
        random = np.random.default_rng(self._seed)  # The same for each past, whatever its batch.
        paths = [np.asarray(past, float)[-history:] for past in pasts for _ in range(samples)]
        found = []
        # The model knows no longer row than a window. Past it, each path is a history of its own.
        for done in range(0, horizon, self._settings.horizon):
            steps = min(self._settings.horizon, horizon - done)
            shares = np.stack([random.permutation(samples) + 0.5 for _ in range(steps)], 1)
            values = self._continue(paths, np.tile(shares / samples, (len(pasts), 1)))
            paths = [
                np.append(*each)[-history:] for each in zip(paths, values[..., 0], strict=True)
            ]
            pooled = values[..., 1:].reshape(len(pasts), samples, steps, -1)
            found.append(np.moveaxis(np.quantile(pooled, QUANTILES, axis=(1, 3)), 0, -1))
        return np.concatenate(found, 1)

    def _continue(self, paths: list[np.ndarray], shares: np.ndarray) -> np.ndarray:
        """By path and step: the value that was drawn, and then the values of `_LEVELS`."""
        codec, unused = self._codec, np.random.default_rng(0)
        scales = list(map(codec.scale, paths))
        texts = [
            self._settings.separator.join(each) for each in map(codec.to_tokens, paths, scales)
        ]
        prompts = {
            text: self._first + self._encode(Prompt.of(text)) + self._between for text in set(texts)
        }
        limit = shares.shape[1] * (1 + len(self._between))
        drafts = [
            _Sample(prompts[text], limit, unused, shares=own)
            for text, own in zip(texts, shares.tolist(), strict=True)
        ]
        list(self._decoder.run(list(drafts), self._draw))
        return np.array(list(map(codec.to_values, (each.bins for each in drafts), scales)))

    def _draw(self, drafts: list[Draft], logits: Tensor) -> None:
        totals = logits[:, self._columns].float().softmax(-1).cumsum(-1).cpu().numpy()
        for draft, total in zip(drafts, totals, strict=True):
            assert isinstance(draft, _Sample)
            shares = np.append(draft.shares[len(draft.bins)], _LEVELS) * total[-1]
            draft.bins.append(total.searchsorted(shares).clip(max=len(total) - 1).tolist())
            draft.add([self._ids[draft.bins[-1][0]], *self._between], ())


def score_forecasts(loaded: LoadedModel, held_out: HeldOutSet, title: str = "") -> Rows:
    """Nothing for a model that lacks the values' tokens, as a base usually does."""
    settings, windows = held_out.scan.data.series, held_out.windows
    if not loaded.tokenizer.get_added_vocab().keys() >= set(settings.tokens()):
        return {}
    forecaster = Forecaster(loaded, settings, _SAMPLES_FOR_SCORES)
    forecasts = forecaster.forecast([each.past for each in windows], settings.horizon, title)
    return {held_out.prefix + n: rows for n, rows in forecast_rows(windows, forecasts).items()}
