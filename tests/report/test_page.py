"""The report page, as text and in a real browser."""

import base64
import itertools
import math
import re
import shutil
from xml.etree import ElementTree

import pytest

from runner.report.page import report_page
from runner.runs.summary import Alert, Lineage, Summary
from runner.sweeps.ranking import rank
from runner.sweeps.trial_results import Trial

RANK, RATE = "adapter.rank", "train.learning_rate"
MARKUP = '</title><script>console.error("ran")</script><img src="missing.png"><i id="injected">'
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync",
         "--disable-quic", "--no-first-run"]  # fmt: skip


def trained(size, rate, steps=300, seed=1):
    """A trial whose loss falls furthest at a large rank and a rate near 8e-3."""
    gain = 0.75 + 0.04 * math.log2(size) - 0.04 * math.log(rate / 8e-3) ** 2 + 0.004 * seed

    def loss(step):
        return 4.1 - gain * (1 - math.exp(-step / 70))

    metrics = [
        {"step": n, "loss": loss(n) + 0.03 * math.sin(n * size)} for n in range(10, steps, 10)
    ]
    metrics += [{"step": n, "eval_loss": loss(n) + 0.05} for n in range(0, steps + 1, 15)]
    metrics[0]["samples"] = [{"prompt": "The Fox and the", "text": "an early attempt"}]
    metrics[-1]["samples"] = [{"prompt": "The Fox and the", "text": " Crow sat in a tree."}]
    run_id = f"r{hash((size, rate, seed)) % 16**12:012x}"
    summary = Summary(
        id=run_id,
        name="snip_lora",
        path=f"/home/ada/outputs/snip_lora/lora-r{size}-lr{rate}-{run_id}",
        status="finished" if steps == 300 else "paused",
        steps=steps,
        train_loss=loss(steps),
        initial_eval_loss=4.15,
        eval_loss=loss(steps) + 0.05,
        trainable_parameters=8192 * size,
        elapsed_seconds=steps * (0.11 + size / 800),
        lineage=Lineage(held_out_hash="fables", tokenizer_hash="bpe"),
    )
    return Trial(summary, {RANK: size, RATE: rate, "seed": seed}, metrics)


def failed(error, settings):
    return Trial(Summary(name="snip_lora", status="failed", error=error), settings, [])


def halving_sweep():
    reached = {(16, 8e-3): 300, (8, 8e-3): 300, (4, 8e-3): 105, (16, 2e-3): 105}
    cells = itertools.product([2, 4, 8, 16], [5e-4, 2e-3, 8e-3, 3.2e-2])
    trials = [trained(*cell, steps=reached.get(cell, 45)) for cell in cells]
    diverged = trials[-1]
    diverged.summary.status, diverged.summary.error = "failed", "The loss is nan at step 45."
    diverged.summary.alerts = [Alert(step=40, level="error", title="Loss spike", text="It is 19.")]
    diverged.metrics[3]["loss"], diverged.metrics[-1]["eval_loss"] = 19.0, math.nan
    return trials


def charts_in(page):
    """Each chart's texts by its title. Parsing them also proves that they are valid XML."""
    found = re.findall(r'base64,([^"]+)" alt="Chart: ([^"]+)"', page)
    trees = {title: ElementTree.fromstring(base64.b64decode(svg)) for svg, title in found}
    return {title: [t.text for t in tree.findall(".//{*}text")] for title, tree in trees.items()}


def test_a_halving_sweep_has_every_part():
    ranking = rank(halving_sweep(), swept=[RANK, RATE])
    page = report_page(ranking, "snip_lora")
    _, cells, *others = charts_in(page).values()
    assert len(others) == 4
    assert [cells.count(t) for t in ("best", "at step 105", "at step 45", "failed")] == [
        1,
        2,
        11,
        1,
    ]
    for text in (ranking.verdict, *ranking.notes, "The loss is nan", "Loss spike", "Crow sat"):
        assert text in page
    assert "an early attempt" not in page


def test_the_heat_map_takes_the_keys_that_vary_and_reads_no_math():
    trials = [trained(4, 2e-3, seed=seed) for seed in range(4)]
    values = itertools.product([r"$\nope{$", "寓話<\x00"], [["q"], ["q", "v"]])
    for each, (template, targets) in zip(trials, values, strict=True):
        each.settings |= {"data.template": template, "adapter.targets": targets}
    charts = charts_in(report_page(rank(trials), "templates"))
    assert r"$\nope{$" in charts["Held-out loss by data.template and adapter.targets"]


def test_a_numeric_axis_has_a_curve_for_each_value_of_the_others():
    trials = []
    for (size, adapter), rows, seed in itertools.product(
        [(4, "lora"), (8, "_dora")], [100, 1000], [1, 2]
    ):
        trials.append(trained(size, 2e-3, seed=seed))
        trials[-1].settings["data.max_rows"] = rows
        trials[-1].point = {"adapter": adapter, "data.max_rows": rows, "seed": seed}
        trials[-1].summary.overlap = {"": 3}
    page = report_page(rank(trials, swept=list(trials[0].point)), "sizes")
    charts = charts_in(page)
    curve = charts["Held-out loss against data.max_rows"]
    assert {"adapter=lora", "adapter=_dora", "100", "1000"} <= set(curve)
    assert not [title for title in charts if RANK in title]
    assert "one standard deviation" in page
    assert page.count("3 rows with a trained prompt") == 8


def test_one_run_has_its_curves_and_nothing_to_compare():
    page = report_page(rank([trained(4, 2e-3)]), "one")
    assert list(charts_in(page)) == ["Training loss", "Held-out loss"]


def test_runs_without_held_out_data_have_their_training_curves():
    trials = [trained(4, 2e-3), trained(8, 2e-3)]
    for each in trials:
        each.summary.scores = {}
        each.metrics = [row for row in each.metrics if "loss" in row]
    page = report_page(rank(trials), "no held-out data")
    assert "No winner" in page
    assert list(charts_in(page)) == ["Training loss"]


def test_scores_on_different_data_are_not_charted_against_each_other():
    trials = [trained(4, 2e-3), trained(8, 8e-3)]
    trials[0].summary.lineage.held_out_hash = "tales"
    assert list(charts_in(report_page(rank(trials), "mixed"))) == ["Training loss", "Held-out loss"]


def test_failed_trials_show_their_reasons():
    page = report_page(rank([failed("no memory", {RANK: 2}), failed("bad \udcff", {})]), "failed")
    assert b"no memory" in page.encode()
    assert "Every run failed" in page
    assert not charts_in(page)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_the_page_is_offline_inert_and_fits_a_phone(tmp_path):
    trials = [*halving_sweep(), failed(MARKUP + "x" * 300, {RANK: 2, "data.template": MARKUP})]
    for each in trials[:2]:
        each.summary.name = MARKUP
        each.metrics[-1]["samples"] = [{"prompt": MARKUP, "text": MARKUP + "y" * 300}]
    file = tmp_path / "report.html"
    file.write_text(report_page(rank(trials, swept=[RANK, RATE]), MARKUP), encoding="utf-8")

    problems, requests = [], []
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        page = browser.new_page(viewport={"width": 380, "height": 800})
        page.on("console", lambda message: problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(file.as_uri())
        page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")

        assert page.evaluate("document.documentElement.scrollWidth") <= 380
        assert (
            page.evaluate("[...document.images].map(each => each.naturalWidth > 0)") == [True] * 6
        )
        assert page.locator("script, #injected").count() == 0
        assert page.title() == MARKUP
        assert MARKUP in page.inner_text("#ranking")
        assert page.locator("blockquote", has_text=MARKUP).count() == 2
        browser.close()
    assert problems == []
    assert [url for url in requests if not url.startswith("data:")] == [file.as_uri()]
