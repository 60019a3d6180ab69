"""Every command works on rows with images."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pandas as pd
import pytest
import yaml

import runner
from runner.data.files.images import Image, data_url
from runner.data.images.finder import ImageFinder
from runner.generation import decoder

from support import tiny, vision
from support.servers import client_of, serving

LABELS = ["red", "blue"]


@pytest.fixture
def folder(here):
    for seed in range(24):
        vision.save_picture(seed, f"pets/{LABELS[seed % 2]}")
    return "data.train=pets"


def image_part(seed):
    url = data_url(vision.encoded(vision.picture(seed)), "png")
    return {"type": "image_url", "image_url": {"url": url}}


def test_a_folder_goes_from_init_to_a_report_with_its_worst_pictures(cli, folder):
    assert cli("init", "pets", folder).status == 0
    written = yaml.safe_load(Path("recipes/pets.yaml").read_text())
    assert {"override /model": "smolvlm"} in written["defaults"]
    assert written["model"] == {"processor_args": {"do_image_splitting": False}}
    assert written["data"]["choices"] == "auto"

    vision.save_model("idefics3", "base")
    settings = [
        "recipe=pets",
        "model.source=base",
        "train.epochs=1",
        "data.holdout=0.4",
        "tracker=none",
    ]
    assert cli("check", *settings, "--json").json["images"] == 24
    assert "<image>" * 4 in cli("preview", *settings).out
    run = runner.run(None, settings)
    assert cli("eval", run.id, "--json").json[0]["exact_match"] == run.summary.scores["exact_match"]

    assert cli("report", run.id, "--out", "page.html").status == 0
    page = Path("page.html").read_text()
    wrong = [row for row in run.read("predictions.json") if row["prediction"] != row["reference"]]
    expected = {ImageFinder().find(row["source"]).as_data_url(320) for row in wrong}
    assert set(re.findall(r'class="picture" src="([^"]+)"', page)) == expected != set()

    assert cli("generate", run.id, "--file", "pets", "--out", "out.csv").status == 0
    answers = pd.read_csv("out.csv")
    assert answers.confidence.nunique() > 12
    first = answers.image[0]
    assert cli("generate", run.id, "", "--image", first).out.strip() == answers.prediction[0]
    alone = runner.generate(run, [{"image": first}])[0]
    assert alone.confidence == pytest.approx(answers.confidence[0], abs=1e-5)
    assert (
        runner.generate(run, "the", images=first).confidence
        != runner.generate(run, "the").confidence
    )
    marked = runner.generate(run, "<image>the", images=first)
    assert marked.confidence == runner.generate(run, "the", images=first).confidence
    assert cli("eval", run.id, "--out", "scored/out.csv").status == 0
    assert all(Path("scored", name).is_file() for name in pd.read_csv("scored/out.csv").image)
    assert "image-text-to-text" in (run.model_dir / "README.md").read_text()
    assert "no vision tower" in cli("export", run.id, "--to", "gguf").err


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        ({"photo": "pictures/0.png", "question": "a", "answer": "b"}, {"images": "photo"}),
        ({"image": "pictures/0.png", "text": "an owl"}, {"images": "image"}),
        ({"file": "pictures/0.png", "label": "owl"}, {"images": "file"}),
    ],
)
def test_init_finds_a_column_of_images(cli, row, columns):
    vision.save_picture(0)
    tiny.write_rows("a.jsonl", [row])
    assert cli("init", "a", "data.train=a.jsonl").status == 0
    assert yaml.safe_load(Path("recipes/a.yaml").read_text())["data"]["columns"] == columns


@pytest.mark.parametrize("kind", ["idefics3", "gemma3"])
def test_the_server_gives_the_answers_of_generate_and_reads_no_file(kind, here):
    vision.save_model(kind, "base")
    question = {"type": "text", "text": "the owl"}
    contents = [[image_part(seed % 5), question] for seed in range(7)]
    contents += [[question], [question, image_part(1), image_part(2)]]
    chats = [[{"role": "user", "content": content}] for content in contents]
    expected = [reply.content for reply in runner.generate("base", chats, max_new_tokens=8)]
    assert len(set(expected)) > 3
    with serving("base") as url, ThreadPoolExecutor(9) as pool:

        def ask(chat):
            reply = client_of(url).chat.completions.create(
                model="base", messages=chat, max_tokens=8
            )
            return reply.choices[0].message.content

        assert list(pool.map(ask, chats)) == expected
        for place in (str(Path(vision.save_picture(0)).absolute()), f"{url}/models"):
            with pytest.raises(openai.BadRequestError, match="is no data: URL"):
                ask(
                    [
                        {
                            "role": "user",
                            "content": [{"type": "image_url", "image_url": {"url": place}}],
                        }
                    ]
                )
        remote = runner.generate("remote", chats[:2], max_new_tokens=8, endpoint=url)
    assert [reply.content for reply in remote] == expected[:2]


def test_an_image_that_takes_several_passes_is_encoded_once(here, monkeypatch):
    vision.save_model("idefics3", "base")
    chats = [chat[:-1] for chat in vision.mixed_chats()]
    expected = runner.generate("base", chats, max_new_tokens=5)
    decoded = []
    original = Image.decoded
    monkeypatch.setattr(Image, "decoded", lambda self: decoded.append(self) or original(self))
    monkeypatch.setitem(decoder._TOKENS_PER_PASS, "cpu", 7)
    assert runner.generate("base", chats, max_new_tokens=5) == expected
    assert len(decoded) == 6


def test_shots_with_images_precede_the_prompt_as_turns_would(cli, folder):
    vision.save_model("idefics3", "base")
    settings = [folder, "data.choices=auto"]
    path = vision.save_picture(50)
    plain, with_shots = (
        runner.generate("base", [{"image": path}], overrides=[*settings, f"data.shots={shots}"])[0]
        for shots in (0, 2)
    )
    assert plain.confidence != with_shots.confidence


def test_a_text_model_refuses_an_image(cli, models, folder):
    answer = cli("generate", models("llama"), "what", "--image", "pets/red/0.png")
    assert (answer.status, "takes only text" in answer.err) == (2, True)


def test_a_text_model_passes_over_a_column_that_is_called_image(cli, train):
    Path("a.csv").write_text("prompt,image\nthe owl,ubuntu:22.04\n")
    run = train("train.max_steps=1")
    assert runner.generate(run, Path("a.csv"), max_new_tokens=2) == runner.generate(
        run, ["the owl"], max_new_tokens=2
    )


def test_an_image_of_one_token_works_in_mistral_3(here):
    vision.save_model("mistral3", "base")
    replies = [
        runner.generate("base", "the", images=vision.picture(seed, (16, 16)), max_new_tokens=4)
        for seed in range(3)
    ]
    assert len({reply.text for reply in replies}) > 1


def test_a_judge_is_refused_for_rows_that_only_their_images_could_grade(cli, models):
    vision.save_model("idefics3", "base")
    tiny.write_rows("a.jsonl", [{"image": vision.save_picture(0), "prompt": "the owl"}])
    judge = f"metrics=[{{name: judge, rubric: right, model: {models('llama')}}}]"
    assert "does not see images" in cli("eval", "base", "data.eval=a.jsonl", judge).err


def test_a_further_set_with_images_is_scored_again_when_one_changes(train, folder):
    vision.save_model("gemma3", "base")
    settings = ["model.source=base", "data.also_eval.pets=pets", "train.max_steps=2"]
    first = train(*settings)
    before = first.summary.scores["pets/eval_loss"]
    vision.picture(99).save("pets/red/0.png")
    again = train(*settings)
    assert again.id == first.id
    assert again.summary.scores["pets/eval_loss"] != before
