"""`sweep=auto`: on real tiny runs, and its choices on landscapes whose best point is known."""

import json
import math
import random
from dataclasses import dataclass, field
from pathlib import Path

import pytest

import runner
from runner.config.yaml_files import recipe_to_yaml
from runner.errors import Diverged, UserError
from runner.runs.folder import Run, open_run
from runner.runs.request import Request, pause_step
from runner.runs.summary import Summary
from runner.sweeps import auto
from runner.sweeps.space import read_space
from runner.sweeps.trials import Trials

from support import tiny

AUTO = ["sweep=auto", "train.max_steps=20", "merge=false", "adapter.rank=4", "sweep.max_rank=16"]


def runs_spent(trials):
    return sum(each["steps"] for each in trials) / trials[0]["planned_steps"]


def gain(trial):
    return trial["initial_eval_loss"] - trial["eval_loss"]


@pytest.mark.slow
def test_it_comes_near_a_grids_best_cell_from_either_side(sweep):
    grid = sweep(*AUTO[1:3], "adapter.rank=4,16", "train.learning_rate=3e-3,1e-2,3e-2,1e-1").json
    rate = open_run(grid[0]["id"]).recipe.train.learning_rate
    for start in (rate / 30, rate * 10):
        answer = sweep(*AUTO, f"train.learning_rate={start}", f"output_dir=from{start}")
        assert answer.status == 0
        assert runs_spent(answer.json) <= 4
        assert gain(answer.json[0]) >= 0.95 * gain(grid[0])
    winner = Run(Path(answer.json[0]["path"]))
    (best,) = winner.output_dir.glob("sweeps/run-auto-*/best.yaml")
    tiny.assert_same_weights(winner, runner.run(best, ["output_dir=alone"]))
    again = sweep(*AUTO, f"train.learning_rate={start}", f"output_dir=from{start}")
    assert again.json == answer.json


@pytest.mark.slow
def test_a_budget_that_ran_out_is_named_and_a_larger_one_goes_on(cli, basics, train):
    """The recipe itself has run before, with no score at the probes' step."""
    settings = [*AUTO[1:4], "train.learning_rate=1e-5"]
    before = train(*settings)
    short = cli(*basics, *settings, "sweep=auto", "sweep.budget=1.2", "--json")
    assert "The budget ran out first" in short.err
    assert "budget ran out" in next(Path("outputs").glob("sweeps/*/report.html")).read_text()
    assert runs_spent([each for each in short.json if each["id"] != before.id]) <= 1.2
    longer = cli(*basics, *settings, "sweep=auto", "sweep.budget=2.5", "--json").json
    assert {each["id"] for each in short.json} < {each["id"] for each in longer}
    assert gain(longer[0]) > 2 * gain(short.json[0])


@pytest.mark.slow
def test_a_rate_that_diverges_is_no_failure_of_the_sweep(sweep):
    Path("cliff.py").write_text(
        "import transformers\n"
        "class Cliff(transformers.TrainerCallback):\n"
        "    def on_step_end(self, args, state, control, model, **more):\n"
        "        if args.learning_rate > 0.1:\n"
        "            next(model.parameters()).data /= 0\n"
    )
    cliff = "train.callbacks=[{_target_:cliff.Cliff}]"
    answer = sweep(*AUTO, cliff, "train.learning_rate=0.2", "sweep.budget=2")
    assert (answer.status, answer.json[0]["status"]) == (0, "finished")
    assert "Non-finite" in answer.json[-1]["error"]


@pytest.mark.slow
def test_stored_weights_fix_the_rank_and_a_stored_seed_costs_the_others_nothing(sweep, train):
    settings = [f"train.init_from={train('merge=false').path}", *AUTO[1:3]]
    train(*settings, "seed=1")
    answer = sweep(*settings, "sweep=auto", "seed=1,2", "sweep.budget=1.4")
    recipes = {each["id"]: open_run(each["id"]).recipe for each in answer.json}
    assert (answer.status, {each.adapter.rank for each in recipes.values()}) == (0, {16})
    assert sum(each["steps"] for each in answer.json if recipes[each["id"]].seed == 2) <= 28


def test_the_api_names_the_command_for_a_sweep(train):
    with pytest.raises(UserError, match=r"is a sweep; start it with .*sweep=auto"):
        train("sweep=auto")


@dataclass
class Landscape:
    """A launcher whose losses follow a formula, with the traits that real runs show."""

    best_rate: float
    cliff: float = 3
    """Times the best rate. Beyond it, all rates end alike."""
    early_bias: float = 1
    """How many times lower the best rate of a probe is."""
    steps: dict = field(default_factory=dict)

    def gain(self, recipe, is_final=True):
        ratio = recipe.train.learning_rate / self.best_rate
        if ratio > self.cliff:
            return 0.3 + random.Random(ratio).uniform(0, 0.01)
        if not is_final:
            ratio *= self.early_bias
        rank = getattr(recipe.adapter, "rank", 1)
        scale = 2 if is_final else 1
        return scale * (1 - 0.3 / rank**0.5) / (1 + 0.15 * math.log(ratio) ** 2)

    def launch(self, jobs, report):
        for number, job in enumerate(jobs):
            recipe, planned = job.recipe, job.recipe.train.max_steps
            name = f"{recipe.train.learning_rate} {recipe.adapter} {recipe.seed}"
            self.steps[name] = step = pause_step(planned, job.request.pause_at) or planned
            if recipe.train.learning_rate > 50 * self.best_rate:
                report(number, Diverged("loss", math.nan, 1))
                continue
            run = Run(Path("formula", str(hash((name, self.best_rate)))))
            scores = {"eval_loss": 5 - self.gain(recipe, step == planned)}
            status = "finished" if step == planned else "paused"
            counts = {"steps": step, "planned_steps": planned, "initial_scores": {"eval_loss": 5}}
            run.save_summary(Summary(name="run", status=status, scores=scores, **counts))
            run.adapter_dir.mkdir(exist_ok=True)
            (run.path / "recipe.yaml").write_text(recipe_to_yaml(recipe))
            with (run.path / "metrics.jsonl").open("a") as file:
                file.write(json.dumps({"step": step, **scores}) + "\n")
            report(number, run)

    def search(self, *arguments):
        """The finished recipes, best first, and the notes."""
        space = read_space([*arguments, "sweep=auto"], None)
        trials = Trials(space, Request(), self)
        notes = auto.search(trials, space.first.recipe.sweep, trials.prepare(space.grid()))
        finished = [each.recipe for each in trials.distinct if each.run and each.run.is_finished]
        return sorted(finished, key=self.gain, reverse=True), notes


def test_it_keeps_to_its_budget_and_finds_the_peak_of_any_landscape(basics):
    rng = random.Random(0)
    for _ in range(12):
        best_rate = 1e-2 * math.exp(rng.uniform(math.log(1 / 30), math.log(100)))
        land = Landscape(best_rate, cliff=rng.uniform(1.5, 5), early_bias=rng.uniform(1, 2.5))
        steps, budget = rng.choice([33, 150, 1000]), rng.choice([1, 1.5, 4, 4, 4, 6])
        found, notes = land.search(*basics, f"train.max_steps={steps}", f"sweep.budget={budget}")
        assert sum(land.steps.values()) <= budget * steps
        peak = found[0].replace("train", learning_rate=best_rate).replace("adapter", rank=16)
        assert land.gain(found[0]) >= 0.95 * land.gain(peak) or (notes and budget < 4), land


def test_seeds_go_together_and_other_keys_get_a_search_each(basics):
    found, _ = Landscape(0.04).search(
        *basics, "train.max_steps=50", "seed=1,2", "adapter=lora,none"
    )
    for kind in ("lora", "none"):
        best = [each for each in found if each.adapter.kind == kind][:2]
        assert {(each.seed, each.train.learning_rate) for each in best} == {(1, 0.04), (2, 0.04)}


def test_a_recipes_own_grid_gives_way_and_a_command_line_list_of_ranks_stays(basics):
    Path("grid.yaml").write_text("sweep: {over: {train.learning_rate: [1, 2], adapter.rank: [1]}}")
    found, _ = Landscape(0.01).search("recipe=grid.yaml", *basics[:-2], "train.max_steps=50")
    assert found[0].adapter.rank == 64
    found, _ = Landscape(0.01).search(*basics, "train.max_steps=50", "adapter.rank=2,3")
    assert {each.adapter.rank for each in found} == {2, 3}
