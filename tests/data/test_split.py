"""Which rows are held out."""

import random

import pytest

from support import tiny
from support.scans import scan_of, sides_of

SPELLINGS = [str, str.upper, " {}\n".format, "{}\u200b".format]
SPELLINGS += [lambda text: text.replace(" ", "\u00a0"), lambda text: text.replace("é", "e\u0301")]


def chat(*contents, system=None):
    turns = [
        {"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(contents)
    ]
    return {"messages": [{"role": "system", "content": system}, *turns] if system else turns}


def answers(number, prompt="question {}".format):
    return [{"prompt": prompt(n), "completion": f"answer {n}", "n": n} for n in range(number)]


def values(rows, field="n"):
    return {row[field] for row in rows}


ROW_KINDS = {
    "answers": ("sft", lambda prompt, n: {"prompt": prompt, "completion": f"a{n}"}),
    "text": ("sft", lambda prompt, n: {"text": prompt}),
    "branches": ("sft", lambda prompt, n: chat(prompt, f"a{n}", *[f"q{n}", "b"] * (n % 2))),
    "one system prompt": ("sft", lambda prompt, n: chat(prompt, f"a{n}", system="Be brief.")),
    "many system prompts": ("sft", lambda prompt, n: chat(prompt, "a", system=f"Be {n}.")),
    "task in the system prompt": ("sft", lambda prompt, n: chat("Go.", f"a{n}", system=prompt)),
    "after a greeting": ("sft", lambda prompt, n: chat("Hi", "Hello", prompt, f"a{n}")),
    "pairs": ("dpo", lambda prompt, n: {"prompt": prompt, "chosen": f"a{n}", "rejected": "b"}),
    "prompts": ("grpo", lambda prompt, n: {"prompt": prompt}),
}


@pytest.fixture
def lines(cli, basics):
    """Returns the line numbers of the rows that `preview` shows with these arguments."""

    def call(*more):
        rows = cli("preview", *basics, "--rows", "all", "--json", *more).json
        return [int(row["source"].rpartition(":")[2]) for row in rows]

    return call


def test_the_split_moves_with_split_seed_only(lines):
    held_out = lines("--held-out")
    assert sorted(held_out + lines()) == list(range(1, 26))
    assert len(held_out) == 5
    assert lines("--held-out", "seed=1") == held_out
    assert lines("--held-out", "data.split_seed=1") != held_out


def test_groups_stay_on_one_side(lines):
    tiny.write_rows("rows.jsonl", [row | {"tree": n // 5} for n, row in enumerate(tiny.TEXTS)])
    assert len({(line - 1) // 5 for line in lines("--held-out", "data.group_by=tree")}) == 1


@pytest.mark.parametrize("kind", ROW_KINDS)
def test_rows_with_one_prompt_stay_on_one_side_however_it_is_spelt(here, kind):
    objective, row_of = ROW_KINDS[kind]
    rows = [
        row_of(spelling(f"café number {n}"), copy) | {"n": n}
        for n in range(50)
        for copy, spelling in enumerate(SPELLINGS)
    ]
    random.Random(0).shuffle(rows)
    scan = scan_of(rows, objective)
    trained, held_out = sides_of(scan)
    assert (len(trained), len(held_out), scan.prompt_overlap) == (270, 30, 0)
    assert not values(trained) & values(held_out)
    assert len(set(zip(scan.groups(True), (row["n"] for row in held_out), strict=True))) == 5
    assert len(set(scan.groups(True))) == 5
    assert scan_of(rows[::-1], objective).held_out_hash == scan.held_out_hash


def test_splitting_by_row_is_as_released_and_counts_the_leak(here):
    rows = answers(200, lambda n: f"question {n // 4}")
    scan = scan_of(rows, split_by="row")
    trained, held_out = sides_of(scan)
    leaked = sum(row["prompt"] in values(trained, "prompt") for row in held_out)
    assert scan.prompt_overlap == leaked > 0
    distinct = answers(200)
    assert scan_of(distinct).held_out_hash == scan_of(distinct, split_by="row").held_out_hash


@pytest.mark.parametrize("others", [0, 10])
def test_rows_that_nearly_all_have_one_prompt_are_split_by_row(here, others):
    scan = scan_of(answers(100, lambda n: f"rare {n // 2}" if n < others else "Write a poem."))
    trained, held_out = sides_of(scan)
    assert len(held_out) in (10, 11)
    assert "split by row" in scan.notes[0]
    assert values(trained, "prompt") & values(held_out, "prompt") == {"Write a poem."}
    assert len(set(scan.groups(True))) >= 5


def test_pairs_with_one_prompt_are_split_by_row(here):
    rows = [{"prompt": "Write.", "chosen": f"a{n}", "rejected": "b"} for n in range(50)]
    assert len(sides_of(scan_of(rows, "dpo"))[1]) == 5


@pytest.mark.parametrize("seed", range(8))
def test_a_frequent_prompt_never_makes_up_the_held_out_set(here, seed):
    scan = scan_of(answers(100, lambda n: "Hi" if n % 2 else f"q{n}"), split_seed=seed)
    _, held_out = sides_of(scan)
    assert (len(values(held_out, "prompt")), scan.notes) == (10, [])


def with_sizes(sizes):
    """Returns rows with distinct answers, of which each prompt has as many as `sizes` says."""
    prompts = [f"q{number}" for number, size in enumerate(sizes) for _ in range(size)]
    return answers(len(prompts), prompts.__getitem__)


@pytest.mark.parametrize(
    "sizes",
    [[100] * 2, [70] * 3, [40] * 5, [35] * 6, [140, 60], [100, 60, 40], [90, 90, *[1] * 20]],
)
def test_rows_with_a_few_prompts_are_split_by_row(here, sizes):
    scan = scan_of(with_sizes(sizes))
    assert len(scan.digests(True)) == len(set(scan.groups(True))) == sum(sizes) // 10
    (note,) = scan.notes
    assert f"one of only {sum(size > 1 for size in sizes)} prompts" in note
    assert "split by row" in note


@pytest.mark.parametrize(
    ("sizes", "held_out_rows"), [([30] * 7, 30), ([20] * 10, 20), ([80, 62, 29, 29], 29)]
)
@pytest.mark.parametrize("seed", range(3))
def test_more_prompts_stay_apart_and_a_single_held_out_one_is_named(
    here, sizes, held_out_rows, seed
):
    scan = scan_of(with_sizes(sizes), split_seed=seed)
    assert (len(scan.digests(True)), scan.prompt_overlap) == (held_out_rows, 0)
    assert "only 1 prompt" in scan.notes[0]


@pytest.mark.parametrize("seed", range(20))
def test_no_sizes_of_prompts_hold_out_far_more_than_asked_or_leak_unsaid(here, seed):
    rng = random.Random(seed)
    sizes = [20 + int(100 * rng.random() ** 3) for _ in range(rng.randint(2, 12))]
    scan = scan_of(with_sizes(sizes), split_seed=seed)
    trained, held_out = sides_of(scan)
    assert 0.04 <= len(held_out) / sum(sizes) <= 0.2
    leaks = values(trained, "prompt") & values(held_out, "prompt")
    assert not leaks or "split by row" in scan.notes[0]


def test_copies_stay_together_among_a_few_prompts(here):
    rows = [row | {"completion": f"a{row['n'] // 5}"} for row in with_sizes([50] * 3)]
    trained, held_out = sides_of(scan_of(rows))
    assert (len(held_out), values(trained, "completion") & values(held_out, "completion")) == (
        15,
        set(),
    )


def test_a_few_prompts_do_not_lift_the_limit_on_held_out_rows(here):
    assert len(scan_of(with_sizes([1200] * 2), holdout=0.5).digests(True)) == 1000


def test_the_few_prompts_of_data_eval_count_as_that_many_groups(here):
    tiny.write_rows("test.jsonl", with_sizes([10] * 4))
    assert len(set(scan_of(answers(5), eval="test.jsonl").groups(True))) == 4


def test_groups_and_prompts_both_stay_together_unless_they_connect_everything(here):
    rows = answers(200, lambda n: f"q{n // 2}")
    paired = [row | {"user": row["n"] // 4 * 2 + row["n"] % 2} for row in rows]
    trained, held_out = sides_of(scan_of(paired, group_by="user"))
    assert len(held_out) == 20
    for field in ("user", "prompt"):
        assert not values(trained, field) & values(held_out, field)
    chained = [row | {"user": (row["n"] + 1) // 2} for row in rows]
    scan = scan_of(chained, group_by="user")
    trained, held_out = sides_of(scan)
    assert (len(held_out), values(trained, "user") & values(held_out, "user")) == (20, set())
    assert "by group alone" in scan.notes[0]


def test_the_groups_of_data_eval_follow_group_by_where_it_has_the_field(here):
    own = [row | {"user": row["n"] // 3} for row in answers(9, "other {}".format)]
    tiny.write_rows("test.jsonl", [*own, {"prompt": "alone", "completion": "a"}])
    groups = scan_of(answers(5), eval="test.jsonl", group_by="user").groups(True).tolist()
    assert [groups.index(group) for group in groups] == [0, 0, 0, 3, 3, 3, 6, 6, 6, 9]


@pytest.mark.parametrize(
    ("most", "expected"), [("auto", 1000), (None, 1200), (50, 50), (5000, 1200)]
)
def test_rows_beyond_max_held_out_are_trained(here, most, expected):
    scan = scan_of(answers(2400), holdout=0.5, max_held_out=most)
    assert (len(scan.digests(True)), len(scan.digests(False))) == (expected, 2400 - expected)


def test_the_default_bounds_the_held_out_text_but_leaves_enough_groups(here):
    texts = [{"text": f"{n:03}".ljust(20_000, "a")} for n in range(200)]
    assert len(scan_of(texts, holdout=0.5).digests(True)) == 50
    crowds = [row | {"user": row["n"] // 60} for row in answers(3000)]
    assert len(set(scan_of(crowds, holdout=0.5, group_by="user").groups(True))) == 20
