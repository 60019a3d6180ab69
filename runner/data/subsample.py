"""Takes the random sample of the training rows that `data.max_rows` asks for."""

import numpy as np

from runner.config.schema import Data
from runner.data.row_hashes import combined
from runner.data.survey import LEFT_OUT, TRAINED, Survey
from runner.errors import UserError


def _shuffled(contents: np.ndarray, random: np.random.RandomState) -> np.ndarray:
    """Returns the rows' indices in a random order, which does not depend on the file's order."""
    order = contents.argsort(kind="stable")
    random.shuffle(order)
    return order


def _strata(answers: np.ndarray, sources: np.ndarray) -> np.ndarray:
    """Returns a hash that is equal for the rows of one source with one label.

    Any answer that occurs more than once counts as a label. All others share one hash.
    """
    order = answers.argsort()
    repeats = np.diff(answers[order]) == 0
    is_unique = ~(np.append(repeats, False) | np.append(False, repeats))
    answers[order[is_unique]] = 0
    return combined(answers, sources)


def _priorities(strata: np.ndarray, random: np.random.RandomState) -> np.ndarray:
    """Returns a number from 0 to 1 for each row. Those of each stratum are evenly spaced.

    The rows below any threshold then hold each stratum's share, up to one row. A random offset
    gives every row the same chance, however small its stratum is.
    """
    order = strata.argsort(kind="stable")
    starts = np.flatnonzero(np.append(True, np.diff(strata[order]) != 0))
    sizes = np.diff(starts, append=len(order))
    spaced = (random.random_sample(len(sizes)) - starts).repeat(sizes)
    spaced += np.arange(len(order))
    spaced /= sizes.repeat(sizes)
    priorities = np.empty(len(order))
    priorities[order] = spaced
    return priorities


def leave_out_beyond_max_rows(sides: np.ndarray, survey: Survey, data: Data) -> None:
    """Sets all but `data.max_rows` of the training rows in `sides` to `LEFT_OUT`, in place.

    The rows are put in one order, whatever `data.max_rows` is, and the first are kept. A smaller
    sample therefore lies within a larger one.
    """
    rows = np.flatnonzero(sides == TRAINED)
    if not data.max_rows or len(rows) <= data.max_rows:
        return
    # NumPy promises that RandomState's stream never changes; its newer generators may.
    random = np.random.RandomState(data.split_seed)
    rows = rows[_shuffled(survey["content"][rows], random)]
    sources = survey["source"][rows]
    priorities = _priorities(_strata(survey["answer"][rows], sources), random)
    if data.train[0].weight:  # A source with a weight needs a row to give.
        first_rows = np.unique(sources, return_index=True)[1]
        if len(first_rows) > data.max_rows:
            raise UserError(
                f"data.max_rows={data.max_rows} is too few, as each of the {len(first_rows)} "
                "sources with a weight needs a row. Raise data.max_rows."
            )
        priorities[first_rows] = -1
    sides[rows[priorities.argsort(kind="stable")[data.max_rows :]]] = LEFT_OUT
