"""Training and generating with images gives what plain transformers gives."""

from pathlib import Path

import pytest
from transformers import AutoModelForImageTextToText

import runner
from runner.model.vision import Vision

from support import tiny, vision

EVERY_KIND = pytest.mark.parametrize("kind", vision.KINDS)
WITHOUT_FEATURES = ("llava_next", "qwen3_vl")
ON_CHATS = ("data.train=chats.jsonl", "data.holdout=0", "train.batch_size=6", "train.max_steps=2")


@pytest.fixture
def tower_runs(monkeypatch):
    """The digest of each image that a tower has run on by itself."""
    digests = []
    original = Vision._run_tower

    def counting(self, model, tokens):
        digests.append(tokens.image.digest)
        return original(self, model, tokens)

    monkeypatch.setattr(Vision, "_run_tower", counting)
    return digests


@EVERY_KIND
def test_the_first_loss_and_the_answers_are_those_of_plain_transformers(kind, train, tower_runs):
    chats, base = vision.mixed_chats(), vision.save_model(kind, "base")
    processor = vision.plain_processor(kind)
    expected = vision.plain_loss(
        AutoModelForImageTextToText.from_pretrained(base), processor, chats
    )
    run = train(*ON_CHATS, "model.source=base")
    assert tiny.losses(run)[0] == pytest.approx(expected.item(), abs=1e-5)
    assert len(tower_runs) == (0 if kind in WITHOUT_FEATURES else 6)

    cached = train(*ON_CHATS, "model.source=base", "seed=7", "merge=false")
    assert tiny.losses(cached)[0] == pytest.approx(expected.item(), abs=1e-5)
    assert len(tower_runs) == (0 if kind in WITHOUT_FEATURES else 6)

    exported = AutoModelForImageTextToText.from_pretrained(run.model_dir)
    replies = runner.generate(run, Path("chats.jsonl"), max_new_tokens=6)
    answers = [vision.plain_answer(exported, processor, chat[:-1], 6) for chat in chats]
    assert [reply.text for reply in replies] == answers
    assert answers[0] != answers[1] or answers[3] != answers[0]
