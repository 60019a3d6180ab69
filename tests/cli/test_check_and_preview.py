"""What `check` and `preview` report about a recipe before it is trained."""

from pathlib import Path

import pytest

from support import tiny


@pytest.fixture
def check(cli, basics):
    return lambda *more: cli("check", *basics, "--json", *more)


def test_preview_marks_trained_tokens_when_piped(cli, basics):
    tiny.write_rows("rows.jsonl", [{"question": "fox \x1b[2J", "answer": "owl"}])
    shown = cli("preview", *basics).out
    assert "rows.jsonl:1" in shown
    assert "<s>### Instruction:\nfox \\x1b[2J\n\n### Response:\n[[owl</s>]]" in shown


def test_check_counts_what_preview_shows(check, cli, basics):
    rows = [*tiny.CONVERSATIONS, tiny.CONVERSATIONS[0], {"prompt": "say </s>", "completion": "no"}]
    tiny.write_rows("rows.jsonl", rows)
    settings = [f"data.eval={tiny.write_rows('eval.jsonl', rows[3:5])}", "adapter.rank=2"]
    found = check(*settings).json
    shown = cli("preview", *basics, "--rows", "all", "--json", *settings).json
    assert found["formats"] == {"prompt_completion": 29}
    assert (found["duplicates"], found["overlap"], found["rows_with_special_tokens"]) == (1, 2, 1)
    assert found["train_tokens"] == sum(len(row["input_ids"]) for row in shown)
    assert found["trained_tokens"] == sum(label != -100 for row in shown for label in row["labels"])
    assert found["trainable_by_target"] == {"q_proj": 2 * 2 * 128, "v_proj": 2 * 2 * 96}
    assert (found["fits"], found["pending"]) == (True, [])
    assert not Path("outputs/run").exists()


def test_check_sees_through_a_pending_stage(cli):
    found = cli("check", "recipe=snip_lora", "--json").json
    assert (found["base_parameters"], found["trainable_parameters"]) == (397_152, 18_432)
    assert found["pending"] == ["train the stage snip_pretrain"]
    assert "train the stage" in cli("check", "recipe=snip_lora").out


def test_check_says_what_to_change_when_a_model_does_not_fit(check):
    huge = ["model=snip", "model.source=null", "adapter=none", "model.architecture.n_embd=16384"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("runner.runs.storage.free_bytes", lambda path: 1 << 60)
        found = check(*huge, "model.architecture.n_layer=64").json
    assert not found["fits"]
    assert "hardware.gradient_checkpointing=true" in found["to_save_memory"]
