"""Reads numeric time series, turns them into tokens, and forecasts them with a language model.

`reader.py` turns the records of `runner.data.files` into series, and `codec.py` turns a series into
text rows for training. `forecaster.py` samples forecasts from a model, and `backtests.py` scores
them. A missing value is called a gap, and is stored as NaN.
"""
