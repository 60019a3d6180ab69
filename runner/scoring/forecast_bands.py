"""Finds the calibration of a run's 80% forecast band, or makes it for a run that has none."""

from contextlib import suppress

from runner.data.rows.row import Window
from runner.errors import RunFailed, UserError
from runner.model.loader import LoadedModel
from runner.runs.folder import BAND_CALIBRATION, Run, read_json
from runner.runs.lineage import changed_files
from runner.scoring.held_out_set import HeldOutSet
from runner.scoring.sets import main_scan
from runner.series.calibration import BandCalibration
from runner.series.forecaster import Forecaster
from runner.system.console import log, warn_once

_WINDOWS = 100
_SAMPLES = 8


def calibration_of(run: Run, loaded: LoadedModel) -> BandCalibration:
    """Returns the run's stored calibration, or else makes and stores one with its model.

    A run that was scored with `forecast_error` has one from its training.
    """
    with suppress(ValueError):
        return BandCalibration.model_validate(read_json(run.path / BAND_CALIBRATION))
    try:
        windows = _held_out_windows(run)
    except UserError as error:
        warn_once(f"The 80% band is not calibrated, and may be too narrow. {error}")
        return BandCalibration()
    log.info(f"Calibrating the 80% band on the held-out values of run {run.id}.")
    settings = run.recipe.data.series
    pasts = [window.past for window in windows]
    forecasts = Forecaster(loaded, settings, _SAMPLES).forecast(pasts, settings.horizon, run.id)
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
