"""A run's model cards are valid, and hold no local path or secret."""

import re

import pytest
import yaml
from huggingface_hub import ModelCard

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
