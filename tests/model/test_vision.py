"""Training and generating with images gives what plain transformers gives."""

import math
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForImageTextToText, pipeline
from transformers.utils import is_torchvision_available

import runner
from runner import api
from runner.config.schema import Model
from runner.errors import UserError
from runner.model import feature_cache
from runner.model.processor_files import load_processor
from runner.model.vision import Vision

from support import tiny, vision
from support.interruptions import assert_unbroken, stopped
from support.ranks import STEADY, assert_matches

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


@pytest.mark.sampled(3)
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
    assert len(set(answers)) > 1


@pytest.fixture
def on_images(train):
    """Trains a tiny model of a kind on the mixed chats, or on other data."""
    vision.mixed_chats()

    def call(kind, *overrides):
        if not Path(kind).exists():
            vision.save_model(kind, kind)
        return train(*ON_CHATS, f"model.source={kind}", *overrides)

    return call


def asked_rows(number, **more):
    rows = [
        {
            "image": vision.save_picture(seed),
            "question": "the owl",
            "response": tiny.WORDS[seed % 3],
        }
        for seed in range(number)
    ]
    tiny.write_rows("asked.jsonl", [row | more for row in rows])
    return "data.train=asked.jsonl"


@pytest.mark.sampled(2)
@pytest.mark.parametrize("kind", ["idefics3", "gemma3", "llava_next"])
@pytest.mark.parametrize("adapter", ["all_linear", "none"])
def test_a_trained_tower_gets_the_gradients_of_plain_transformers(kind, adapter, on_images):
    run = on_images(kind, f"adapter={adapter}", "adapter.vision=true", "train.warmup_ratio=0")
    model = AutoModelForImageTextToText.from_pretrained(kind)
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    after = AutoModelForImageTextToText.from_pretrained(run.model_dir).state_dict()
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    assert any("vision" in name for name in changed)
    assert not list(Path("outputs/.cache").glob("features/*"))
    if adapter == "none":
        vision.plain_loss(model, vision.plain_processor(kind), vision.mixed_chats()).backward()
        gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]
        expected = torch.nn.utils.get_total_norm(gradients).item()
        assert tiny.losses(run, "grad_norm")[0] == pytest.approx(expected, rel=1e-4)


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "change",
    [
        ["hardware.padded=true"],
        ["hardware.tokens_per_pass=8"],
        ["hardware.gradient_checkpointing=true"],
        ["hardware.devices=2"],
    ],
    ids=str,
)
@pytest.mark.parametrize("tower", ["false", "true"])
def test_hardware_does_not_change_the_result(change, tower, on_images):
    settings = [f"adapter.vision={tower}", "train.batch_size=1", "train.max_steps=7", *STEADY]
    reference = on_images("idefics3", *settings)
    assert_matches(on_images("idefics3", *settings, *change, "output_dir=other"), reference)


def test_an_interrupted_run_with_a_damaged_cache_ends_like_an_unbroken_one(on_images):
    settings = ["idefics3", asked_rows(20), "data.holdout=0.2", "train.max_steps=6"]
    reference = on_images(*settings, "output_dir=unbroken")
    stopped(on_images, 3, *settings)
    entries = sorted(Path("outputs/.cache/features").iterdir())
    entries[0].write_bytes(entries[0].read_bytes()[:-1] + b"x")
    entries[1].write_bytes(b"")
    entries[2].unlink()
    assert_unbroken(on_images(*settings), reference)


def test_only_images_that_come_again_are_cached_and_only_if_they_fit(
    on_images, tower_runs, monkeypatch
):
    settings = ["idefics3", asked_rows(20), "data.holdout=0.2", "metrics=[exact_match]"]
    on_images(*settings, "train.batch_size=8")
    assert len(tower_runs) == 20
    assert len(list(Path("outputs/.cache/features").iterdir())) == 4
    monkeypatch.setattr(feature_cache, "_SPARE_BYTES", 1 << 60)
    on_images(*settings, "train.max_steps=4")
    assert len(list(Path("outputs/.cache/features").iterdir())) == 4


def test_the_trials_of_a_sweep_share_the_cache(on_images, sweep):
    vision.save_model("idefics3", "base")
    settings = ["model.source=base", asked_rows(20), "train.max_steps=4", "metrics=[exact_match]"]
    assert sweep(*settings, "adapter.rank=2,4").status == 0
    assert len(list(Path("outputs/.cache/features").iterdir())) == 20


def test_the_id_follows_the_bytes_of_the_images_and_not_their_place(on_images):
    data = asked_rows(8)
    first = on_images("idefics3", data)
    shutil.copytree("pictures", "copy/pictures")
    shutil.copy("asked.jsonl", "copy")
    assert on_images("idefics3", "data.train=copy/asked.jsonl").id == first.id
    vision.picture(99).save("copy/pictures/3.png")
    changed = on_images("idefics3", "data.train=copy/asked.jsonl")
    assert changed.id != first.id
    assert tiny.losses(changed)[0] != tiny.losses(first)[0]
    assert on_images("idefics3", data).id == first.id


@pytest.mark.parametrize("loss_on", ["responses", "all"])
def test_no_cut_goes_through_an_image_and_no_image_is_trained(loss_on, basics):
    vision.save_model("idefics3", "base")
    tiny.write_rows("chats.jsonl", [{"messages": vision.mixed_chats()[5]}] * 2)
    tokenizer = vision.plain_processor("idefics3").tokenizer
    placeholder = tokenizer.convert_tokens_to_ids("<image>")
    settings = [*basics, *ON_CHATS, "model.source=base", f"data.loss_on={loss_on}"]
    whole = next(api.preview(None, settings))
    seen = set()
    for limit in range(len(whole.input_ids), whole.input_ids.index(placeholder), -17):
        with suppress(UserError):  # No answer is left.
            row = next(api.preview(None, [*settings, f"data.max_length={limit}"]))
            assert row.input_ids == whole.input_ids[: len(row.input_ids)]
            assert placeholder not in row.labels
            seen.add(row.input_ids.count(placeholder))
    assert seen - {0} == {20, 40}


@pytest.mark.parametrize("kind", ["idefics3", "qwen3_5"])
def test_dpo_and_grpo_see_the_images(kind, on_images):
    data = asked_rows(6, rejected="old")
    run = on_images(kind, data, "objective=dpo", "train.warmup_ratio=0", "data.eval=asked.jsonl")
    assert tiny.losses(run)[0] == pytest.approx(math.log(2), abs=1e-5)
    processor = vision.plain_processor(kind)
    trained, base = map(AutoModelForImageTextToText.from_pretrained, (run.model_dir, kind))

    def gain(seed, answer):
        chat = [vision.turn("user", seed, "the owl"), vision.turn("assistant", answer)]
        tokens = len(processor.tokenizer(answer).input_ids) + 1
        losses = [vision.plain_loss(model, processor, [chat]) for model in (base, trained)]
        return (losses[0] - losses[1]) * tokens

    margins = torch.stack([gain(n, tiny.WORDS[n % 3]) - gain(n, "old") for n in range(6)])
    expected = -torch.nn.functional.logsigmoid(run.recipe.objective.beta * margins).mean()
    assert run.summary.eval_loss == pytest.approx(expected.item(), abs=1e-4)

    grpo = ["objective=grpo", "objective.rewards=[chrf]", "objective.max_new_tokens=6"]
    sampled = on_images(kind, asked_rows(6), *grpo, "objective.samples=4")
    assert tiny.losses(sampled, "grad_norm")[0] > 0


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [("idefics3", {"do_image_splitting": False}), ("qwen3_5", {"max_pixels": 256})],
)
def test_the_processors_settings_are_trained_and_exported(kind, arguments, on_images):
    ((name, value),) = arguments.items()
    run = on_images(kind, f"model.processor_args.{name}={value}")
    if name == "max_pixels":
        arguments = {"size": {"shortest_edge": 64, "longest_edge": 256}}
    processor, chats = vision.plain_processor(kind, **arguments), vision.mixed_chats()
    expected = vision.plain_loss(
        AutoModelForImageTextToText.from_pretrained(kind), processor, chats
    )
    assert tiny.losses(run)[0] == pytest.approx(expected.item(), abs=1e-5)
    assert tiny.losses(run)[0] != tiny.losses(on_images(kind))[0]
    assert (
        load_processor(Model(source=[str(run.model_dir)])).key
        == load_processor(run.recipe.model).key
    )
    for file in run.model_dir.glob("*processor_config.json"):
        assert (run.adapter_dir / file.name).read_text() == file.read_text()


@pytest.mark.skipif(not is_torchvision_available(), reason="`make test-vision` has torchvision")
@EVERY_KIND
def test_a_plain_pipeline_on_the_export_gives_the_same_answers(kind, on_images):
    run = on_images(kind, "data.system=be red", "model.processor_args.image_mean=[0.1,0.2,0.3]")
    plain = pipeline("image-text-to-text", run.model_dir)
    options = {"return_full_text": False, "skip_special_tokens": False}
    options["generate_kwargs"] = {"do_sample": False, "max_new_tokens": 6}
    answers = [
        plain(text=chat[:-1], **options)[0]["generated_text"] for chat in vision.mixed_chats()
    ]
    replies = runner.generate(run, Path("chats.jsonl"), max_new_tokens=6)
    assert [reply.text for reply in replies] == [
        text.removesuffix("<|im_end|>").removesuffix("</s>") for text in answers
    ]


@pytest.mark.parametrize(
    ("kind", "overrides", "cause"),
    [
        ("idefics3", ["model.processor_args.do_image_spliting=false"], "do_image_splitting"),
        ("idefics3", ["model.processor_args.size=wide"], "model.processor_args"),
        ("idefics3", ["model.processor_args.image_seq_len=3"], "the vision tower gives it"),
        ("gemma3", ["model.processor_args.do_pan_and_scan=true"], "would not keep it"),
        ("idefics3", ["data.template=chatml"], "does not show"),
        ("idefics3", ["data.train=rows.jsonl", "adapter.vision=true"], "has no images"),
        ("idefics3", ["data.train=captions.jsonl"], "data.columns.images=image"),
        ("idefics3", ["data.train=spelt.jsonl"], "spells out a token"),
        ("idefics3", ["model.source=text"], "takes only text"),
    ],
)
def test_what_cannot_work_is_refused_with_its_cause(kind, overrides, cause, on_images, models):
    Path("text").symlink_to(models("llama"))
    tiny.write_rows("captions.jsonl", [{"image": "pictures/0.png", "text": "the owl"}])
    chat = [vision.turn("user", 0, "an <image>"), vision.turn("assistant", "red")]
    tiny.write_rows("spelt.jsonl", [{"messages": chat}])
    with pytest.raises(UserError, match=cause):
        on_images(kind, *overrides)


def test_dpo_on_text_scores_a_further_set_of_pairs_with_images_as_eval_does(on_images):
    tiny.write_rows(
        "pairs.jsonl", [{"prompt": word, "chosen": "red", "rejected": "old"} for word in tiny.WORDS]
    )
    asked_rows(4, rejected="old")
    settings = [
        "data.train=pairs.jsonl",
        "objective=dpo",
        "data.holdout=0.3",
        "data.also_eval.seen=asked.jsonl",
    ]
    run = on_images("gemma3", *settings, "train.best_by=seen/eval_loss", "train.warmup_ratio=0")
    during = tiny.losses(run, "seen/eval_loss")
    assert during[-1] == pytest.approx(run.summary.scores["seen/eval_loss"], abs=1e-5)
    assert during[-1] != pytest.approx(math.log(2), abs=1e-4)
