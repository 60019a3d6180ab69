"""A run records the git commit of its recipe's folder, and whether there were changes."""

import subprocess

import pytest

from runner.config.compose import compose
from runner.runs.git_state import git_state

from support.config_files import save


def git(*arguments):
    author = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    return subprocess.check_output(["git", "-C", "team", *author, *arguments], text=True).strip()


@pytest.fixture
def commit(here):
    save({"team/mine.yaml": "defaults: [snip_lora]\nmodel: {source: a}\n", "team/notes.txt": "a"})
    git("init")
    git("add", ".")
    git("commit", "-m", "Add a recipe")
    return git("rev-parse", "HEAD")


def state(*arguments):
    return git_state(compose(arguments))


def test_only_changed_files_and_the_recipes_own_new_files_count_as_changes(commit):
    save({"team/outputs/log.txt": "", "team/new.yaml": "seed: 1\n"})
    assert state("recipe=team/mine.yaml") == (commit, False)
    assert state("recipe=team/new.yaml") == (commit, True)
    save({"team/notes.txt": "b"})
    assert state("recipe=team/mine.yaml") == (commit, True)


def test_without_a_recipe_the_working_folder_counts(commit, monkeypatch):
    assert state() == (None, None)
    monkeypatch.chdir("team")
    assert state() == (commit, False)


def test_a_run_and_a_sweeps_trials_keep_the_commit_and_git_never_sees_a_stored_run(
    commit, train, sweep
):
    save({"team/mine.yaml": "merge: false\n"})
    run = train("recipe=team/mine.yaml", "output_dir=team/outputs")
    assert (run.summary.lineage.git_commit, run.summary.lineage.git_dirty) == (commit, True)
    assert state(f"recipe={run.path}") == (None, None)
    git("commit", "-am", "Merge nothing")
    trials = sweep("recipe=team/mine.yaml", "seed=1,2").json
    states = {(each["lineage"]["git_commit"], each["lineage"]["git_dirty"]) for each in trials}
    assert states == {(git("rev-parse", "HEAD"), False)}
