"""Turns the bytes of data files into records, and writes records back to files.

A record is a row as its file holds it, together with its place ("path:line"). This package knows
file types such as CSV, JSON and Parquet. It does not know what a record's fields mean: that is
the job of `runner.data.rows`, which imports this package and is never imported by it.

To add a file type:

1. Write a module here with a function that yields `records.Records`, as `workbooks.py` does.
2. Call that function from `readers._records_by_type`. If the type is not text, also add its suffix
   to `readers.BINARY_SUFFIXES`.
3. Add the suffix to `DATA_SUFFIXES` in `runner/config/data_folders.py`, so that such files are
   found in folders.
"""
