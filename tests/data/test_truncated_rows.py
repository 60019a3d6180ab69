"""`data.too_long=cut` reports the tokens that it drops."""

from support import tiny


def test_truncation_says_how_many_tokens_it_lost(cli, basics):
    file = tiny.write_rows("given.jsonl", [{"text": " fox" * 30}])
    data = [f"data.train={file}", "data.holdout=0", "data.template=chatml"]
    answer = cli("check", *basics, *data, "data.max_length=10", "data.too_long=cut", "--json")
    assert (answer.json["tokens_lost"], "loses 22 tokens" in answer.err) == (22, True)
