"""A run's model cards are valid, and hold no local path or secret."""

import re
from pathlib import Path

import pytest
import yaml
from huggingface_hub import ModelCard

import runner
from runner.export.card import is_edited

from support.facts import run_on_facts


@pytest.fixture(scope="module")
def tuned(tmp_path_factory, models):
    return run_on_facts(tmp_path_factory.getbasetemp(), models)


def test_model_cards_can_be_published(tuned):
    for folder, library in ((tuned.adapter_dir, "peft"), (tuned.model_dir, "transformers")):
        card = ModelCard.load(folder / "README.md")
        assert (card.data.library_name, card.data.base_model) == (library, None)
        assert f"{tuned.summary.eval_loss:.4f}" in card.text
        assert (
            yaml.safe_load(card.text.split("```yaml")[-1].removesuffix("```\n"))["train"][
                "max_steps"
            ]
            == 50
        )
        assert not re.search(r"[ '\"]/\w|hf_abc|# <b>", card.content)


def recipe_in(card):
    return yaml.safe_load(card.text.split("```yaml")[-1].split("```")[0])


def results_in(card):
    return {
        (each.dataset_name, each.metric_type): each.metric_value for each in card.data.eval_results
    }


@pytest.mark.parametrize("export", ["adapter", "model"])
def test_the_usage_example_gives_the_answer_of_generate(tuned, export, monkeypatch, capsys):
    monkeypatch.chdir(tuned.path / export)
    example = ModelCard.load("README.md").text.split("```python")[1].split("```")[0]
    exec(example.replace("YOUR PROMPT", "Where is Quor?"), {})
    assert capsys.readouterr().out == "big red fox\n"


def test_the_card_lists_the_changed_settings_and_they_give_the_run_again(train, models):
    run = train("adapter.rank=2", "data.system=big", "license=MIT")
    card = ModelCard.load(run.model_dir / "README.md")
    settings = recipe_in(card)
    assert (card.data.license, settings["adapter"]) == ("mit", {"kind": "lora", "rank": 2})
    assert settings["data"] == {"train": "rows.jsonl", "holdout": 0.2, "system": "big"}
    assert not {"optimizer", "vocab", "seed", "output_dir"} & settings.keys()
    Path("again.yaml").write_text(yaml.safe_dump(settings))
    assert runner.check("again.yaml", [f"model.source={models('llama')}"]).id == run.id


def test_the_model_index_has_each_set_s_scores(train):
    run = train("metrics=[chrf]", "data.also_eval.whole=rows.jsonl")
    results = results_in(ModelCard.load(run.adapter_dir / "README.md"))
    scores = run.summary.scores
    assert len(results) == len(scores)
    assert results["Held-out rows of rows.jsonl", "chrf"] == round(scores["chrf"], 4)
    assert results["whole", "eval_loss"] == round(scores["whole/eval_loss"], 4)


def test_a_licence_and_new_scores_reach_a_finished_run_and_keep_the_user_s_edits(train):
    run = train()
    edited = run.model_dir / "README.md"
    edited.write_text(edited.read_text() + "\nMy notes.\n")
    for license in ("mit", "apache-2.0"):
        assert train(f"license={license}", "metrics=[chrf]").id == run.id
        for folder in (run.adapter_dir, run.model_dir):
            card = ModelCard.load(folder / "README.md")
            assert card.data.license == recipe_in(card)["license"] == license
            assert "chrf" in {metric for _, metric in results_in(card)}
    assert edited.read_text().endswith("My notes.\n")
    assert (is_edited(run, run.model_dir), is_edited(run, run.adapter_dir)) == (True, False)


def test_a_licence_with_spaces_is_refused(cli):
    assert "such as apache-2.0" in cli("license='Apache 2'").err
