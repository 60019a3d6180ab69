"""`check` and `preview`."""

import argparse
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

from runner.cli.output import print_json, print_rows, short_path, suggest
from runner.cli.parsing import Parser, number
from runner.config.compose import compose
from runner.config.schema import Hardware, Recipe
from runner.data.files.records import list_names
from runner.data.scan import scan_data
from runner.resolve import resolve
from runner.runs import trust
from runner.scoring.sets import check_sets
from runner.system.console import log, printable


def _recipe(options: argparse.Namespace, anywhere: bool = False) -> tuple[Recipe, list[str]]:
    """With the code that it would run. Finds the mistakes that need no model library."""
    composed = compose(options.overrides, options.config_dir)
    composed.show_notices()
    trust.require_for_recipe(composed, options.trust_code, trains=False)
    recipe = composed.recipe
    if anywhere:
        recipe = recipe.replace(hardware=Hardware(device="cpu")).replace("tracker", kind="none")
    scan_data(resolved := resolve(recipe, options.config_dir).recipe)
    check_sets(resolved, import_functions=False)
    return recipe, [each.description for each in trust.code_of(replace(composed, recipe=resolved))]


def _listed(counts: dict[str, int]) -> str:
    return ", ".join(f"{name} {value:,}" for name, value in counts.items())


def _print_check(found: dict[str, Any]) -> None:
    verdict = "fits" if found["fits"] else f"does not fit; try {', '.join(found['to_save_memory'])}"
    lists = (
        "formats",
        "lengths",
        "parts_left_out",
        "trainable_by_target",
        "adapted",
        "not_adapted",
    )
    shown = found | {name: _listed(found[name]) or "none" for name in lists}
    shown["unused_fields"] = printable(", ".join(found["unused_fields"])) or "none"
    lines = {
        "Run": f"{found['id'] or 'its id follows from the stage'}, {{status}}",
        "Objective": "{objective}" * (found["objective"] != "sft"),
        "Format": "{formats}" + "; {template} template" * bool(found["template"]),
        "Unused fields": "{unused_fields}",
        "Rows": "{rows_read:,} read; examples: {train_examples:,} + {eval_examples:,} held out",
        "Split chats": "{conversations_split:,}, so that each answer follows its own prompt"
        * bool(found["conversations_split"]),
        "Tokens": "{train_tokens:,} ("
        + ("in prompts" if found["objective"] == "grpo" else "{trained_percent:.1f}% trained")
        + ") + {eval_tokens:,} held out",
        "Lengths": "{lengths} (limit {max_length:,})",
        "Too long": "{rows_cut:,} cut, {rows_split:,} split, {rows_dropped_too_long:,} dropped"
        + "; the cuts lose {tokens_lost:,} tokens" * bool(found["rows_cut"]),
        "Bad rows": "{rows_dropped_bad:,} dropped"
        + "; {rows_marked_bad:,} left out as marked" * bool(found["rows_marked_bad"]),
        "Equal pairs": "{pairs_equal:,} left out" * ("pairs" in found["formats"]),
        "Left out": "{parts_left_out}" * bool(found["parts_left_out"]),
        "Duplicates": "{duplicates:,} in training; {overlap:,} held-out rows are also trained on"
        + ", and {prompt_overlap:,} have a prompt that is"
        * (found["prompt_overlap"] > found["overlap"]),
        "Special tokens": "{rows_with_special_tokens:,} rows have one in their own text",
        "Steps": "{steps:,} ({epochs:.3g} epochs)",
        "Trainable": "{trainable_parameters:,} of {base_parameters:,}: {trainable_by_target}",
        "Adapted": "{adapted}",
        "Not adapted": "{not_adapted}",
        "Hardware": "{device}, {precision}"
        + "; padded, as {padded_because}" * bool(found["padded_because"]),
        "Memory": "about {estimated_peak_memory_mb:,} of {available_memory_mb:,} MB: " + verdict,
    }
    rows = [(label, line.format(**shown)) for label, line in lines.items() if line]
    rows += [("Metrics", ", ".join(found["metrics"]))] * bool(found["metrics"])
    if choices := found["choices"]:
        rows.append(("Choices", f"{len(choices):,}: {list_names(choices)}"))
    for name, each in found["also_eval"].items():
        scores = ", ".join([*each["losses"][:1], *each["metrics"]])
        rows.append(
            (f"Set {name}", f"{each['rows']:,} rows, {each['overlap']:,} also trained on: {scores}")
        )
    rows += [("Runs code", each) for each in found["code"]]
    print_rows([*rows, *(("Pending", task) for task in found["pending"])])


def check_command(arguments: list[str]) -> None:
    options = Parser("check").takes_recipe().takes_trust().read(arguments)
    recipe, code = _recipe(options)

    from runner import inspection

    found = inspection.check(recipe, options.config_dir) | {"code": code}
    if options.json:
        print_json(found)
    else:
        _print_check(found)
        suggest(["preview", *arguments], arguments or ["--run"])


def _marked(row: dict[str, Any], decode: Callable[..., str]) -> str:
    start, end = ("\x1b[1;32m", "\x1b[0m") if sys.stdout.isatty() else ("[[", "]]")
    shown, before = "", list[int]()
    decode = partial(decode, clean_up_tokenization_spaces=False)
    for trained, tokens in groupby(
        zip(row["input_ids"], row["labels"], strict=True), lambda pair: pair[1] >= 0
    ):
        # Decoded after the piece before it: alone, a piece may lose its leading space.
        ids = [token for token, _ in tokens]
        piece, before = decode(before + ids)[len(decode(before)) :], ids
        shown += f"{start}{printable(piece)}{end}" if trained else printable(piece)
    return shown


def _row_count(text: str) -> float:
    return sys.maxsize if text == "all" else number(int, 1)(text)


def preview_command(arguments: list[str]) -> None:
    parser = Parser("preview").takes_recipe().takes_trust()
    parser.add_argument("--rows", type=_row_count, default=3, metavar="N|all", help="how many (3)")
    parser.add_argument("--held-out", action="store_true", help="show held-out rows instead")
    options = parser.read(arguments)
    # Rows are the same on any hardware, so a GPU recipe can be previewed on a laptop.
    recipe, _ = _recipe(options, anywhere=True)

    from runner import inspection

    plan, _ = inspection.plan_ahead(recipe, options.config_dir)
    rows = inspection.preview(plan, options.rows, options.held_out)
    if options.json:
        print_json(list(rows))
        return
    log.info(f"Trained tokens are {'green' if sys.stdout.isatty() else 'in [[ ]]'}.")
    for row in rows:
        place = printable(short_path(row["source"]))
        sides = {", chosen": row, ", rejected": row["rejected"]} if "rejected" in row else {"": row}
        for name, side in sides.items():
            trained = sum(label >= 0 for label in side["labels"][1:])
            print(f"--- {place}{name}: {len(side['labels']):,} tokens, {trained:,} trained")
            print(_marked(side, plan.vocabulary.tokenizer.decode), end="\n\n")
