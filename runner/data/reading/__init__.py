"""Users' files in, rows out: a source gives records, and a format turns each into a row."""

from runner.data.reading.building import read_rows
from runner.data.reading.number_series import read_series
from runner.data.reading.prompts import read_prompt_rows, read_tool_file
from runner.data.reading.timeline import NumberSeries

__all__ = ["NumberSeries", "read_prompt_rows", "read_rows", "read_series", "read_tool_file"]
