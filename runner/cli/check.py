"""The `check` command, which checks a recipe and its data without training, and prints a table."""

from collections.abc import Iterator

from runner import api
from runner.cli.output import print_json, print_rows, suggest
from runner.cli.parsing import Parser
from runner.config.cards import CARDS
from runner.data.files.records import join_names

# `api.Check` is only named in quotes here, because importing it imports torch.
Line = tuple[str, str]
"""One line of the printed table: its label and its text."""


def _listed(counts: dict[str, int]) -> str:
    return ", ".join(f"{name} {value:,}" for name, value in counts.items()) or "none"


def _data_lines(check: "api.Check") -> Iterator[Line]:
    """Yields the lines about the data's format, and its numbers of rows and tokens."""
    data = check.data
    template = f"; {data.template} template" if data.template else ""
    yield "Format", _listed(data.formats) + template
    yield "Unused fields", ", ".join(data.unused_fields) or "none"
    examples = f"{check.train_examples:,} + {check.eval_examples:,} held out"
    yield "Rows", f"{data.rows_read:,} read; examples: {examples}"
    if data.images:
        yield "Images", f"{data.images:,}"
    if data.conversations_split:
        reason = "so that each answer follows its own prompt"
        yield "Split chats", f"{data.conversations_split:,}, {reason}"
    share = "in prompts" if check.objective == "grpo" else f"{check.trained_percent:.1f}% trained"
    yield "Tokens", f"{check.train_tokens:,} ({share}) + {check.eval_tokens:,} held out"
    yield "Lengths", f"{_listed(check.lengths)} (limit {data.max_length:,})"


def _data_problem_lines(check: "api.Check") -> Iterator[Line]:
    """Yields `check`'s lines on truncated, dropped and repeated rows, and on special tokens."""
    data = check.data
    too_long = f"{data.rows_cut:,} cut, {data.rows_split:,} split"
    too_long += f", {data.rows_dropped_too_long:,} dropped"
    if data.rows_cut:
        too_long += f"; the cuts lose {data.tokens_lost:,} tokens"
    yield "Too long", too_long
    marked = f"; {data.rows_marked_bad:,} left out as marked" if data.rows_marked_bad else ""
    yield "Bad rows", f"{data.rows_dropped_bad:,} dropped{marked}"
    if "pairs" in data.formats:
        yield "Equal pairs", f"{data.pairs_equal:,} left out"
    if data.parts_left_out:
        yield "Left out", _listed(data.parts_left_out)
    overlap = f"{check.overlap:,} held-out rows are also trained on"
    if check.prompt_overlap > check.overlap:
        overlap += f", and {check.prompt_overlap:,} have a prompt that is"
    yield "Duplicates", f"{check.duplicates:,} in training; {overlap}"
    yield "Special tokens", f"{data.rows_with_special_tokens:,} rows have one in their own text"


def _training_lines(check: "api.Check") -> Iterator[Line]:
    """Yields the lines about the steps, the trained parameters and the hardware."""
    epochs = f"{check.epochs:.3g}"
    yield "Steps", f"{check.steps:,} ({epochs} {'epoch' if epochs == '1' else 'epochs'})"
    parameters = f"{check.trainable_parameters:,} of {check.base_parameters:,}"
    yield "Trainable", f"{parameters}: {_listed(check.trainable_by_target)}"
    yield "Adapted", _listed(check.adapted)
    yield "Not adapted", _listed(check.not_adapted)
    padded = f"; padded, as {check.padded_because}" if check.padded_because else ""
    device = f"{check.on.cards} x {check.on.name}" if check.on else check.device
    yield "Hardware", f"{device}, {check.precision}{padded}"
    if check.attention:
        checkpointing = "with" if check.gradient_checkpointing else "no"
        size = f"up to {check.tokens_per_pass:,} tokens; {checkpointing} gradient checkpointing"
        yield "Micro-batches", f"{size}; {check.attention} attention"
    yield "Compiled", "yes" if check.torch_compiled else f"no, as {check.not_compiled_because}"


def _memory_lines(check: "api.Check") -> Iterator[Line]:
    """Yields the lines about the memory, and about what would make the run fit."""
    memory = f"{check.estimated_peak_memory_mb:,} of {check.available_memory_mb:,} MB"
    if check.fits:
        verdict = "fits"
    elif check.can_fit:
        verdict = f"does not fit; try {' '.join(check.to_save_memory)}"
    else:
        verdict = "does not fit, whatever the overrides; it needs a smaller model or more memory"
    yield "Memory", f"about {memory}: {verdict}"
    if check.on or not check.fits:
        parts = {name.replace("_", " "): size for name, size in check.memory_mb.items() if size}
        yield "Memory by use", _listed(parts)
    if not check.on or check.fits:
        return
    for card, overrides in check.on.fits_on.items():
        if overrides:
            yield "Would fit on", f"{card}, with {' '.join(overrides)}"
    if as_it_is := [card for card, overrides in check.on.fits_on.items() if not overrides]:
        yield "Would fit on", f"{', '.join(as_it_is)}, as it is"
    if not (check.can_fit or check.on.fits_on):
        yield "Would fit on", "none of the cards, as each device holds the whole model"


def _time_range(seconds: tuple[float, float]) -> str:
    """Returns a range of times to two digits, such as `40 s to 3.5 min`."""

    def text(value: float) -> str:
        units = (("days", 86_400, 172_800), ("h", 3600, 5400), ("min", 60, 90), ("s", 1, 0))
        unit, size = next((unit, size) for unit, size, least in units if value >= least)
        return f"{float(f'{value / size:.2g}'):,g} {unit}"

    return " to ".join(dict.fromkeys(map(text, seconds)))


def _card_lines(check: "api.Check") -> Iterator[Line]:
    """Yields the lines about the time and the disk space that `--on` adds."""
    plan = check.on
    if not plan:
        return
    for name in plan.stages_that_do_not_fit:
        command = f"check recipe={name} --on {plan.card}"
        yield "Stage", f"{name} does not fit; `{command}` says what to change in its file"
    condition = "" if check.fits else ", if it did fit"
    yield "Time", f"{_time_range(plan.seconds)}{condition}; estimated, never measured on a card"
    for name, seconds in plan.seconds_by_part.items():
        if seconds[1] >= 1:
            yield f"  {name}", _time_range(seconds)
    slow, fast = (float(f"{speed:.2g}") for speed in plan.tokens_per_second)
    yield "Speed", f"{slow:,.0f} to {fast:,.0f} tokens a second in the training steps"
    yield "Not counted", ", ".join(plan.left_out)
    each = " for the first trial" if isinstance(check, api.SweepCheck) else ""
    yield "Disk", f"about {check.disk_mb:,} MB{each}, besides the base model"


def _scoring_lines(check: "api.Check") -> Iterator[Line]:
    """Yields `check`'s lines on the metrics, `data.choices` and any additional evaluation sets."""
    if check.metrics:
        yield "Metrics", ", ".join(check.metrics)
    if check.choices:
        yield "Choices", f"{len(check.choices):,}: {join_names(check.choices)}"
    if check.schema:
        fields = join_names(list(check.schema.get("properties", [])))
        yield "Schema", f"answers are restricted to JSON{fields and f' with the keys {fields}'}"
    for name, held_out in check.also_eval.items():
        scores = ", ".join([*held_out.losses[:1], *held_out.metrics])
        rows = f"{held_out.rows:,} rows, {held_out.overlap:,} also trained on"
        yield f"Set {name}", f"{rows}: {scores}"


def _sweep_lines(check: "api.SweepCheck") -> Iterator[Line]:
    """Yields the lines about a sweep's trials and their steps."""
    trials = "as many as sweep.budget allows" if check.trials is None else f"{check.trials:,}"
    yield "Sweep", check.sweep
    for key, values in check.swept.items():
        yield "Swept", f"{key}: {join_names(values)}"
    yield "Trials", trials
    yield "Total steps", f"{check.total_steps:,} at most"
    yield "", ""
    time = ", and the time that of the whole sweep" if check.on else ""
    yield "First trial", f"is described below, but the memory is that of the largest trial{time}"


def _lines(check: "api.Check") -> Iterator[Line]:
    if isinstance(check, api.SweepCheck):
        yield from _sweep_lines(check)
    yield "Run", f"{check.id or 'its id follows from the stage'}, {check.status}"
    if check.objective != "sft":
        yield "Objective", check.objective
    yield from _data_lines(check)
    yield from _data_problem_lines(check)
    yield from _training_lines(check)
    yield from _memory_lines(check)
    yield from _card_lines(check)
    yield from _scoring_lines(check)
    for description in check.code:
        yield "Runs code", description
    for task in check.pending:
        yield "Pending", task


def command(arguments: list[str]) -> None:
    parser = Parser("check").takes_recipe().takes_primary_config().takes_trust()
    parser.add_argument("--multirun", "-m", action="store_true", help="check a sweep's trials")
    parser.add_argument(
        "--on",
        metavar="CARD",
        help=f"plan for a GPU that this machine lacks: {', '.join(CARDS)}; 4xh100 for several",
    )
    options = parser.read(arguments)
    check = api.check(
        None,
        options.overrides,
        multirun=options.multirun,
        on=options.on,
        trust_code=options.trust_code,
        config_dir=options.config_dir,
    )
    if options.json:
        print_json(check.as_json())
        return
    print_rows(_lines(check))
    if check.on:  # The commands that come next belong on the other machine.
        return
    previews = [] if options.multirun else [["preview", *arguments]]
    suggest(*previews, arguments or ["--run"])
