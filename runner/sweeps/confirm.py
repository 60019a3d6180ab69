"""`sweep.confirm`: trains a sweep's best settings with further seeds, to test the winner's lead.

The finalists and their seeds follow from the stored trials, so repeating a sweep's command
continues an interrupted confirmation, and a larger `sweep.confirm` reuses the earlier seeds.
"""

from collections.abc import Iterable
from itertools import count as count_from
from itertools import islice

from runner.config.groups import Sweep
from runner.scoring.comparison import experiment_of
from runner.sweeps.ranking import Ranking, rank
from runner.sweeps.trial_results import Group
from runner.sweeps.trials import Entry, Trials
from runner.system.console import count, log

FINALISTS = 3
_SEED_LIMIT = 2**32
# A trial that is running or was interrupted is a paused finalist that a command began to finish.
_FINALIST_STATUSES = ("finished", "running", "interrupted", "paused")


def most_further_trials(settings: Sweep, combinations: int | None = None) -> int:
    """Returns how many trials `sweep.confirm` may add to a sweep.

    `combinations` is the number of settings that the sweep tries, not counting seeds, or None if
    that is not known in advance. Finalists that the sweep has paused are also trained to the end.
    """
    finalists = min(FINALISTS, FINALISTS if combinations is None else combinations)
    return finalists * settings.confirm if finalists > 1 else 0


def finalists_of(ranking: Ranking) -> list[Group]:
    """Returns the settings that get further seeds: the best finished ones, then paused ones."""
    candidates = [
        group
        for status in _FINALIST_STATUSES
        for group in ranking.groups
        if group.status == status and ranking.metric.name in group.best.summary.scores
    ]
    # The seeds of one setting are in several groups if they have not come equally far.
    by_setting: dict[str, Group] = {}
    for group in candidates:
        by_setting.setdefault(group.best.experiment, group)
    return list(by_setting.values())[:FINALISTS]


def further_seeds(used: Iterable[int], number: int) -> list[int]:
    """Returns the first seeds after the largest one that is in use."""
    taken = set(used)
    following = (seed % _SEED_LIMIT for seed in count_from(max(taken) + 1))
    return list(islice((seed for seed in following if seed not in taken), number))


def confirm(trials: Trials, settings: Sweep) -> list[str]:
    """Trains the finalists to the end and with further seeds. Returns notes for the report."""
    results = {entry: entry.as_trial() for entry in trials.distinct}
    ranking = rank(list(results.values()), settings.metric)
    if not ranking.winner:
        return []
    finalists = [
        [
            entry
            for entry, trial in results.items()
            if trial.summary.id and trial.experiment == group.best.experiment
        ]
        for group in finalists_of(ranking)
    ]
    if len(finalists) < 2:
        return ["sweep.confirm trained nothing, as there are no other settings to compare with."]

    if any(results[first].is_of_earlier_release for first, *_ in finalists):
        return [
            "sweep.confirm trained nothing, because further seeds would not be trained in the way "
            "that an earlier release trained these trials."
        ]

    seeds = further_seeds((entry.recipe.seed for entry in results), settings.confirm)
    further: list[Entry] = []
    for first, *_ in finalists:
        repeats = trials.prepare([(*first.point_without("seed"), f"seed={seed}") for seed in seeds])
        if len({experiment_of(entry.resolved.settings) for entry in [first, *repeats]}) > 1:
            return [
                "sweep.confirm trained nothing, because another seed would also change other "
                "settings. Give a fixed value to each key that interpolates ${seed}."
            ]
        further += repeats

    log.info(f"Confirming {count(len(finalists), 'finalist')} with {count(len(seeds), 'seed')}.")
    further = trials.register(further)
    for entry in further:
        entry.confirms = True
    due = [*(entry for entries in finalists for entry in entries), *further]
    trials.check_models(due)
    trials.advance(due, None)
    return []
