"""Forecasts time series with a model, as a median and an 80% prediction interval.

The forecasts are in each series' own units.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from runner.config.sources import Series
from runner.data.rows.row import Prompt
from runner.data.templates import text_start_ids
from runner.generation.decoder import Decoder
from runner.generation.generator import Generator
from runner.generation.row_progress import RowProgress
from runner.generation.sampling import SequenceState
from runner.model.loader import LoadedModel
from runner.series.backtests import QUANTILES
from runner.series.codec import SeriesCodec

# The model's distribution at one step of one path is summarised by its values at these quantiles.
_LEVELS = (np.arange(200) + 0.5) / 200
_PATHS_AT_A_TIME = 512
SCORING_SAMPLES = 8
"""The number of paths in a forecast that is scored, or that calibrates the 80% band."""


@dataclass(eq=False)
class _Path(SequenceState):
    """One sampled continuation of a series."""

    quantiles: Sequence[float] = ()
    """For each step, the quantile of the model's distribution at which the path continues."""
    bins: list[list[int]] = field(default_factory=list)
    """For each step so far, the bin that the path took, followed by the bins at `_LEVELS`."""


class Forecaster:
    """Forecasts a time series by sampling continuations (paths) of it from a language model.

    At each time step, the paths' whole next-value distributions are pooled to give the quantiles.
    The samples are stratified over each step's distribution, so a few paths do the work of many.
    """

    def __init__(
        self,
        loaded: LoadedModel,
        settings: Series,
        samples: int,
        seed: int = 0,
        decoder: Decoder | None = None,
    ) -> None:
        tokenizer = loaded.tokenizer
        self._settings = settings
        self._samples = samples
        self._seed = seed
        self._codec = SeriesCodec(settings)
        self._encode = Generator(replace(loaded, chat=False)).encode
        self._decoder = decoder or Decoder(loaded.model, loaded.hardware)
        self._first_ids = (
            [] if text_start_ids(tokenizer) else text_start_ids(tokenizer, settings.bos)
        )
        # Only the tokens of value bins may be sampled: no word, no gap and no end of text.
        self._bin_ids = tokenizer.convert_tokens_to_ids(self._codec.tokens[:-1])
        self._bin_columns = torch.tensor(self._bin_ids, device=loaded.model.device)
        two_values = settings.separator.join(self._codec.tokens[:2])
        self._separator_ids = tokenizer(two_values, add_special_tokens=False).input_ids[1:-1]

    def forecast(self, pasts: Sequence[ArrayLike], horizon: int, title: str = "") -> np.ndarray:
        """Forecasts the next `horizon` values of each series, given its known values in `pasts`.

        The result has the shape (series, horizon, 3). Its last axis holds the 10%, 50% and 90%
        quantiles: the median between the ends of the 80% prediction interval.
        """
        forecasts: list[np.ndarray] = []
        block_size = max(1, _PATHS_AT_A_TIME // self._samples)
        progress = RowProgress(title, "forecasting", len(pasts))
        for start in range(0, len(pasts), block_size):
            block = pasts[start : start + block_size]
            forecasts.extend(self._forecast_block(block, horizon))
            progress.advance(len(block))
        return np.reshape(forecasts, (len(pasts), horizon, len(QUANTILES)))

    def _forecast_block(self, pasts: Sequence[ArrayLike], horizon: int) -> np.ndarray:
        history = self._settings.history
        samples = self._samples
        # Every past gets the same random numbers, so its forecast does not depend on its block.
        random = np.random.default_rng(self._seed)
        paths = [np.asarray(past, float)[-history:] for past in pasts for _ in range(samples)]
        parts = []
        # The model was trained on one horizon. Beyond that, each path becomes a history of its own.
        for done in range(0, horizon, self._settings.horizon):
            steps = min(self._settings.horizon, horizon - done)
            strata = np.stack([random.permutation(samples) + 0.5 for _ in range(steps)], 1)
            values = self._continue(paths, np.tile(strata / samples, (len(pasts), 1)))
            paths = [
                np.append(path, sampled)[-history:]
                for path, sampled in zip(paths, values[..., 0], strict=True)
            ]
            pooled = values[..., 1:].reshape(len(pasts), samples, steps, -1)
            parts.append(np.moveaxis(np.quantile(pooled, QUANTILES, axis=(1, 3)), 0, -1))
        return np.concatenate(parts, 1)

    def _continue(self, histories: list[np.ndarray], quantiles: np.ndarray) -> np.ndarray:
        """Samples one continuation of each series in `histories`, at the given `quantiles`.

        For each series and time step, the result has the sampled value, followed by the values of
        the model's distribution at the quantiles in `_LEVELS`.
        """
        codec = self._codec
        scales = list(map(codec.scale, histories))
        texts = [
            self._settings.separator.join(tokens)
            for tokens in map(codec.to_tokens, histories, scales)
        ]
        prompts = {
            text: self._first_ids + self._encode(Prompt.of(text)) + self._separator_ids
            for text in set(texts)
        }
        limit = quantiles.shape[1] * (1 + len(self._separator_ids))
        unused_random = np.random.default_rng(0)
        paths = [
            _Path(prompts[text], limit, unused_random, quantiles=path_quantiles)
            for text, path_quantiles in zip(texts, quantiles.tolist(), strict=True)
        ]
        list(self._decoder.run(list(paths), self._sample_bins))
        return np.array(list(map(codec.to_values, (path.bins for path in paths), scales)))

    def _sample_bins(self, paths: list[SequenceState], logits: Tensor) -> None:
        distributions = logits[:, self._bin_columns].float().softmax(-1).cumsum(-1).cpu().numpy()
        for path, cumulative in zip(paths, distributions, strict=True):
            assert isinstance(path, _Path)
            levels = np.append(path.quantiles[len(path.bins)], _LEVELS) * cumulative[-1]
            bins = cumulative.searchsorted(levels).clip(max=len(cumulative) - 1).tolist()
            path.bins.append(bins)
            path.add([self._bin_ids[bins[0]], *self._separator_ids], ())
