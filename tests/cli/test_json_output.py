"""What `--json` prints is valid JSON."""

import math

from runner.cli.output import print_json


def test_json_has_null_for_what_is_no_finite_number(capsys):
    print_json({"scores": [math.nan, -math.inf, 0.1], "text": "NaN"})
    assert capsys.readouterr().out == '{"scores": [null, null, 0.1], "text": "NaN"}\n'
