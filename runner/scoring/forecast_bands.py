"""Finds the values that calibrate a run's 80% forecast band, and forecasts with that band.

They are the values that the run held out, and the newest values of the series to forecast that the
run was not trained on.
"""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from runner.data.rows.row import Window
from runner.errors import RunFailed, UserError
from runner.model.loader import LoadedModel
from runner.runs.folder import BAND_CALIBRATION, Run, read_json
from runner.runs.lineage import changed_files
from runner.scoring.held_out_set import HeldOutSet
from runner.scoring.sets import main_scan
from runner.series.backtests import find_trained, trained_windows
from runner.series.calibration import BandCalibration, scale_band
from runner.series.codec import SeriesCodec
from runner.series.forecaster import SCORING_SAMPLES, Forecaster
from runner.system.console import log, warn_once

_WINDOWS = 100
_RECENT_HORIZONS = 8


def calibration_of(run: Run, loaded: LoadedModel) -> BandCalibration:
    """Returns the run's stored calibration, or else makes and stores one with its model.

    A run that was scored with `forecast_error` has one from its training.
    """
    with suppress(ValueError):
        return BandCalibration.model_validate(read_json(run.path / BAND_CALIBRATION))
    settings = run.recipe.data.series
    try:
        windows = _held_out_windows(run)
    except UserError as error:
        log.info(f"The run cannot calibrate the 80% band. {error}")
        return BandCalibration(horizon=settings.horizon)
    log.info(f"Calibrating the 80% band on the held-out values of run {run.id}.")
    pasts = [window.past for window in windows]
    forecasts = Forecaster(loaded, settings, SCORING_SAMPLES).forecast(
        pasts, settings.horizon, run.id
    )
    calibration = BandCalibration.of(windows, forecasts)
    with suppress(RunFailed):  # The run's folder may be read-only.
        calibration.save(run)
    return calibration


def _held_out_windows(run: Run) -> list[Window]:
    """Returns some of the windows that a run held out, or raises `UserError` to say why not."""
    data = run.recipe.data
    windows = []
    if run.summary.eval_examples:
        if changed := changed_files(run, data.eval or data.train):
            raise UserError(f"{changed[0]} has changed since run {run.id} was trained.")
        if scan := main_scan(run.recipe):
            windows = HeldOutSet("", scan).windows
    if not windows:
        raise UserError(f"Run {run.id} held no values out.")
    return windows[:_WINDOWS]  # They are in the order of their hashes, so this is a random sample.


def _mean_widths(forecasts: np.ndarray) -> np.ndarray:
    return np.ptp(forecasts, axis=2, keepdims=True).mean(1, keepdims=True)


class CalibratedForecaster:
    """Forecasts series with a run's model, and calibrates each band on values before its start."""

    def __init__(self, run: Run, loaded: LoadedModel, samples: int, seed: int) -> None:
        self._run_id = run.id
        self._settings = settings = run.recipe.data.series
        self._codec = SeriesCodec(settings)
        self._forecaster = Forecaster(loaded, settings, samples, seed)
        self._calibrating_forecaster = Forecaster(loaded, settings, SCORING_SAMPLES)
        self._held_out = calibration_of(run, loaded)
        self._trained = trained_windows(run)

    def forecast(self, windows_by_series: Sequence[list[Window]], horizon: int) -> list[np.ndarray]:
        """Returns the forecasts from each series' windows, as (windows, steps, quantiles)."""
        pasts = [window.past for windows in windows_by_series for window in windows]
        forecasts = iter(self._uncalibrated(pasts, horizon))
        results = []
        for windows in windows_by_series:
            recent = self._recent_calibrations(windows)
            calibrated = []
            for window in windows:
                known = [each for end, each in recent.items() if end <= window.start]
                if not (known or self._held_out.distances):
                    warn_once(
                        "The 80% band is not calibrated, and may be too narrow. That takes "
                        "values that the run was not trained on."
                    )
                further = known[-_RECENT_HORIZONS:]
                calibrated.append(self._held_out.apply(next(forecasts), window, further))
            results.append(np.array(calibrated))
        return results

    def _uncalibrated(self, pasts: list[np.ndarray], horizon: int) -> np.ndarray:
        """Returns forecasts whose bands are as wide as those that the calibration has measured.

        More paths give a wider band. Each band is therefore scaled to the mean width that it has
        with the calibration's paths, so that it is calibrated for any `samples` and `seed`.
        """
        title = self._run_id if len(pasts) > 1 else ""
        forecasts = self._forecaster.forecast(pasts, horizon, title)
        widths = _mean_widths(forecasts)
        wanted = _mean_widths(self._calibrating_forecaster.forecast(pasts, horizon))
        factors = np.divide(wanted, widths, out=np.ones_like(widths), where=widths > 0)
        return scale_band(forecasts, factors)

    def _recent_calibrations(self, windows: list[Window]) -> dict[int, BandCalibration]:
        """Forecasts a series' recent values, and keys each horizon's calibration by its end."""
        horizon = self._settings.horizon
        recent = self._unseen_windows(windows[0].values, min(window.start for window in windows))
        forecasts = self._calibrating_forecaster.forecast(
            [window.past for window in recent], horizon
        )
        return {
            window.start + horizon: BandCalibration.of([window], forecast[None])
            for window, forecast in zip(recent, forecasts, strict=True)
        }

    def _unseen_windows(self, values: np.ndarray, first_start: int) -> list[Window]:
        """Cuts a series into horizons, from some time before `first_start` to its end.

        Those that the run was trained on, or has calibrated its band on already, are left out.
        """
        if self._trained is None:
            return []
        history, horizon = self._settings.history, self._settings.horizon
        first = max(history, first_start - _RECENT_HORIZONS * horizon)
        was_trained = find_trained(values, first, self._codec, self._trained)
        unseen = []
        for start in reversed(range(len(values) - horizon, first - 1, -horizon)):
            window = Window(values, start)
            has_history = np.isfinite(window.past[-history:]).any()
            is_trained = was_trained[start - first :][:horizon].any()
            if has_history and not is_trained and not self._held_out.has_all_values(window):
                unseen.append(window)
        return unseen
