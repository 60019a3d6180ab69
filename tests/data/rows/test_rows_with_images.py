"""Images are read from rows in all the ways that people keep them."""

import json
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import datasets
import pandas as pd
import pytest

from runner.config.compose import compose
from runner.config.sources import Source
from runner.data.files.images import Image
from runner.data.files.in_memory import save_rows
from runner.data.files.records import BadRow
from runner.data.rows.builder import read_rows
from runner.data.rows.prompts import read_prompt_rows
from runner.data.rows.row import parts_of
from runner.data.scan import scan_data
from runner.errors import UserError

from support import tiny, vision

A, B = "pictures/0.png", "pictures/1.png"
ASKED = {"question": "Which?", "answer": "red"}
SLOT, TEXT = {"type": "image"}, {"type": "text", "text": "Which?"}


@pytest.fixture(autouse=True)
def pictures(here):
    """The data lies in a folder of its own, so that paths relative to this one would fail."""
    for seed in range(40):
        vision.save_picture(seed, "data/pictures")


def spelt(messages):
    """Each turn's texts, with the path of each image."""
    names = {Image.of(Path("data", name).read_bytes()): name for name in (A, B)}
    return [[names.get(part, part) for part in parts_of(turn)] for turn in messages]


def read(record, kind="answers", **source):
    tiny.write_rows("data/rows.jsonl", [record])
    (row,) = read_rows(Source(path="data/rows.jsonl", **source), kind=kind)
    return row


def chat(*content):
    turns = [{"role": "user", "content": list(content)}, {"role": "assistant", "content": "red"}]
    return {"messages": turns}


def sharegpt(question):
    return {
        "conversations": [{"from": "human", "value": question}, {"from": "gpt", "value": "red"}]
    }


@pytest.mark.parametrize(
    ("record", "columns", "question"),
    [
        (ASKED | {"image": A}, None, [A, "Which?"]),
        (ASKED | {"Images": [A, B]}, None, [A, B, "Which?"]),
        (ASKED | {"images": None, "image": A}, None, [A, "Which?"]),
        (ASKED | {"image": None}, None, ["Which?"]),
        (ASKED | {"images": []}, None, ["Which?"]),
        (ASKED | {"photo": A}, {"images": "photo"}, [A, "Which?"]),
        (ASKED | {"meta": {"files": [B]}}, {"images": "meta.files"}, [B, "Which?"]),
        (ASKED | {"image": A}, {"prompt": "{question} See {image}."}, ["Which? See ", A, "."]),
        ({"image": A, "instruction": "Which?", "output": "red"}, None, [A, "Which?"]),
        ({"image": A, "label": "red"}, None, [A]),
        ({"image": A, "caption": "red"}, None, [A]),
        ({"image": A, "prediction": "red", "confidence": 0.9}, None, [A]),
        ({"image": A, "text": "red"}, {"images": "image"}, [A]),
        ({"image": A, "text": "Which?", "label": "red"}, {"images": "image"}, [A, "Which?"]),
        ({"image": A, "colour": "red"}, {"completion": "colour"}, [A]),
        (
            {"image": A, "label": "red"},
            {"prompt": "{image}Which?", "completion": "label"},
            [A, "Which?"],
        ),
        (chat(TEXT, SLOT, SLOT) | {"images": [B, A]}, None, ["Which?", B, A]),
        (chat({"type": "image", "image": A}, TEXT), None, [A, "Which?"]),
        (chat({"type": "image", "url": A}), None, [A]),
        (chat({"type": "image", "path": A}, TEXT) | {"images": [A]}, None, [A, "Which?"]),
        (chat(TEXT, {"type": "image_url", "image_url": {"url": A}}), None, ["Which?", A]),
        (chat({"type": "input_image", "image_url": A}, TEXT), None, [A, "Which?"]),
        (sharegpt("<image>Is it<image>?") | {"images": [A, B]}, None, [A, "Is it", B, "?"]),
        (sharegpt("What is <image> in SVG?"), None, ["What is <image> in SVG?"]),
    ],
)
def test_each_spelling_puts_its_images_in_their_places(record, columns, question):
    row = read(record, columns=columns)
    assert spelt(row.messages) == [question, ["red"]]
    assert set(row.unused_fields) <= {"confidence"}
    ((_, prompt),) = read_prompt_rows(Path("data/rows.jsonl"), columns or {})
    if "text" not in record:
        assert spelt(prompt.messages) == [question]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (sharegpt("<image><image>") | {"images": [A]}, "1 image, and 2 places"),
        (sharegpt("<image>") | {"images": []}, "0 images, and 1 place"),
        (chat(SLOT, TEXT), "0 images, and 1 place"),
        (chat({"type": "video", "path": "a.mp4"}, TEXT), "a part that is not text"),
        (ASKED | {"image": "pictures/none.png"}, "'pictures/none.png' is missing"),
        (ASKED | {"images": [A] * 257}, "more than 256 images"),
        (chat(*[{"type": "image", "path": A}] * 257), "more than 256 images"),
        (ASKED | {"video": "a.mp4"}, "it has `video`"),
        ({"image": None, "label": "red"}, "is empty"),
    ],
)
def test_a_row_whose_images_do_not_fit_is_bad(record, cause):
    row = read(record)
    assert isinstance(row, BadRow)
    assert cause in row.reason


@pytest.mark.parametrize(
    "record",
    [
        {"image": A, "prompt": "Which?", "chosen": "red", "rejected": "blue"},
        {
            "images": [A],
            "prompt": chat(SLOT, TEXT)["messages"][:1],
            "chosen": [{"role": "assistant", "content": "red"}],
            "rejected": [{"role": "assistant", "content": "blue"}],
        },
    ],
)
def test_both_sides_of_a_pair_have_the_image(record):
    pair = read(record, "pairs")
    assert [spelt(side.messages) for side in pair.sides] == [
        [[A, "Which?"], ["red"]],
        [[A, "Which?"], ["blue"]],
    ]


@pytest.mark.parametrize("way", ["parquet", "arrow", "csv", "memory", "pillow", "metadata"])
def test_a_table_of_images_with_class_names_gives_the_same_rows_however_it_is_saved(way):
    paths = [f"data/{A}", f"data/{B}"]
    features = {"image": datasets.Image(), "label": datasets.ClassLabel(names=["red", "blue"])}
    images = [{"bytes": Path(path).read_bytes(), "path": None} for path in paths]
    table = datasets.Dataset.from_dict(
        {"image": images, "label": [0, 1]}, datasets.Features(features)
    )
    labels = {"label": ["red", "blue"]}
    if way == "parquet":
        table.to_parquet(path := "a.parquet")
    elif way == "arrow":
        table.save_to_disk(path := "saved")
    elif way == "csv":
        pd.DataFrame({"images": [[A], [B]], **labels}).to_csv(path := "data/a.csv", index=False)
    elif way == "metadata":
        pd.DataFrame({"file_name": [A, B], **labels}).to_csv("data/metadata.csv", index=False)
        path = "data"
    else:
        rows = table if way == "pillow" else {"image": paths, **labels}
        path = save_rows("data.train", rows, Path("elsewhere"))
    rows = list(read_rows(Source(path=path)))
    assert [spelt(row.messages) for row in rows] == [[[A], ["red"]], [[B], ["blue"]]]


def test_a_folder_has_a_subfolder_for_each_label_and_perhaps_for_each_split():
    for split, label, seed in [("train", "cat", 0), ("train", "test", 1), ("val", "cat", 2)]:
        vision.save_picture(seed, f"pets/{split}/{label}")
    Path("pets/train/cat/.DS_Store").write_text("")
    Path("pets/README.md").write_text("Pets.")
    Path("pets/classes.txt").write_text("cat\ntest\n")
    vision.save_picture(3, "pets/unlabelled")
    vision.save_picture(4, "pets")
    Path("pets/train/test").rename("linked")
    Path("pets/train/test").symlink_to(Path("linked").absolute())
    Path("pets/train/cat/loop").symlink_to(Path("pets/train").absolute())

    def labels(**source):
        return [row.messages[-1]["content"] for row in read_rows(Source(**source))]

    assert labels(path="pets") == labels(path="pets/train") == ["cat", "test"]
    assert (
        labels(path="pets", split="validation") == labels(path="pets", split="train[:1]") == ["cat"]
    )
    assert len(read_prompt_rows(Path("pets/val/cat"), {})) == 1


@pytest.mark.parametrize(
    ("name", "header", "given"),
    [
        ("metadata.csv", "file_name", "data"),
        ("metadata.csv", "file_name", ""),
        ("a.csv", "image", ""),
    ],
)
def test_a_table_of_prompts_may_have_only_images(name, header, given):
    Path("data", name).write_text(f"id,{header}\n1,{A}\n")
    path = Path(given or f"data/{name}")
    ((_, prompt),) = read_prompt_rows(path, {})
    assert spelt(prompt.messages) == [[A]]
    ((_, prompt),) = read_prompt_rows(path, {"prompt": f"Which {{{header}}}?"}, required=True)
    assert spelt(prompt.messages) == [["Which ", A, "?"]]
    with pytest.raises(UserError, match="there is no field 'qestion'"):
        read_prompt_rows(path, {"prompt": "qestion"}, required=True)


def scanned(*overrides):
    return scan_data(compose(["data.train=data/rows.jsonl", *overrides]).recipe)


def test_the_split_keeps_each_image_on_one_side_and_divides_rows_with_one_question():
    rows = [
        {"image": f"pictures/{seed}.png", "question": question, "answer": "red"}
        for seed in range(40)
        for question in ("Which?", "Why?")
    ]
    tiny.write_rows("data/rows.jsonl", rows)
    scan = scanned("data.holdout=0.25")
    sides = [
        {row.images[0] for _, row, held_out in scan.rows() if held_out == side} for side in (0, 1)
    ]
    assert list(map(len, sides)) == [30, 10]
    assert (scan.duplicates, scan.overlap, scan.prompt_overlap, scan.images) == (0, 0, 0, 80)


def test_an_image_that_is_repaired_is_read_at_the_next_scan():
    tiny.write_rows("data/rows.jsonl", [ASKED | {"image": name} for name in (A, "late.png")])
    with pytest.raises(UserError, match=r"rows.jsonl:2: the image 'late.png' is missing"):
        scanned()
    assert scanned("data.bad_rows=drop", "data.holdout=0").training_rows == 1
    vision.picture(99).save("data/late.png")
    assert scanned("data.bad_rows=drop", "data.holdout=0").training_rows == 2


def test_a_recipe_of_an_earlier_revision_still_drops_its_rows_with_images():
    rows = [ASKED | {"image": A}, ASKED, ASKED | {"question": "<image>", "image": None}]
    tiny.write_rows("data/rows.jsonl", rows)
    assert scanned("data.bad_rows=drop", "data.holdout=0", "training_revision=1").training_rows == 2


def test_a_url_is_fetched_only_if_the_user_says_so_and_then_only_once(monkeypatch, here):
    monkeypatch.setattr("huggingface_hub.cached_assets_path", lambda *names: here / "assets")
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *ignored):
            asked.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory="data")) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        urls = [f"http://127.0.0.1:{server.server_port}/{name}" for name in (A, "gone.png")]
        Path("data/rows.jsonl").write_text(
            "\n".join(json.dumps(ASKED | {"image": u}) for u in urls)
        )
        with pytest.raises(UserError, match=r"data\.images=fetch"):
            scanned()
        assert not asked
        scan = scanned("data.images=fetch", "data.bad_rows=drop", "data.holdout=0")
        assert [spelt(row.messages) for _, row, _ in scan.rows()] == [[[A, "Which?"], ["red"]]]
        server.shutdown()
    assert asked == [f"/{A}", "/gone.png"]
    assert "404" in scan.first_bad_rows[0]
