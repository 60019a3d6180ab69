"""Computes macro F1 from counts for each label, which can be added up over groups of rows.

A row holds its predicted and its true label. The score equals scikit-learn's macro F1 over every
predicted or true label. scikit-learn is too slow to resample with, and once it is installed,
transformers imports it at each start.
"""

import numpy as np

# On a label with fewer independent rows, F1 is too biased for an interval to hold the true score.
_FEWEST_GROUPS = 5
_MOST_RARE_LABELS = 0.05


def _numbered(rows: np.ndarray) -> tuple[np.ndarray, int]:
    """Returns the rows with their labels numbered from 0, and the number of labels."""
    labels, numbers = np.unique(rows, return_inverse=True)
    return numbers.reshape(rows.shape), len(labels)


def _counts(rows: np.ndarray, size: int) -> np.ndarray:
    """Returns each label's hits, followed by how often each label is predicted or true."""
    predicted, true = rows.T
    hits = np.bincount(true[predicted == true], minlength=size)
    return np.concatenate([hits, np.bincount(rows.ravel(), minlength=size)])


def _f1(hits: np.ndarray, totals: np.ndarray) -> np.ndarray:
    return 2 * hits / np.maximum(totals, 1)


def of_counts(counts: np.ndarray) -> np.ndarray:
    """Returns the mean F1 of the labels that occur, from their counts on the last axis."""
    hits, totals = np.split(counts, 2, -1)
    return _f1(hits, totals).sum(-1) / np.count_nonzero(totals, -1)


def score(rows: np.ndarray) -> float:
    return float(of_counts(_counts(*_numbered(rows))))


def paired_counts(pair: np.ndarray, groups: np.ndarray) -> list[np.ndarray]:
    """Returns the counts of each group for two models, whose rows are the two items of `pair`."""
    numbered, size = _numbered(pair)
    members = [np.flatnonzero(groups == group) for group in range(groups.max() + 1)]
    return [np.stack([_counts(rows[each], size) for each in members]) for rows in numbered]


def _cells(rows: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, ...]:
    """Returns the group, label, hits and occurrences for each label within each group."""
    numbered, size = _numbered(rows)
    keys = groups[:, None] * size + numbered
    cell_rows, cell_count = _numbered(keys)
    return *np.divmod(np.unique(keys), size), *np.split(_counts(cell_rows, cell_count), 2)


def scores_left_out(rows: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Returns the score with each group left out in turn, which changes only its labels' F1."""
    group, label, own_hits, own_totals = _cells(rows, groups)
    hits, totals = np.bincount(label, own_hits), np.bincount(label, own_totals)
    f1 = _f1(hits, totals)
    changes = _f1(hits[label] - own_hits, totals[label] - own_totals) - f1[label]
    labels_lost = np.bincount(group, totals[label] == own_totals)
    return (f1.sum() + np.bincount(group, changes)) / (len(f1) - labels_lost)


def groups_per_label(rows: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Returns in how many groups each label is the true one, which is 0 if only predicted."""
    numbered, size = _numbered(rows)
    return np.bincount(np.unique(groups * size + numbered[:, 1]) % size, minlength=size)


def why_too_rare(rows: np.ndarray, groups: np.ndarray) -> str | None:
    """Returns why the labels have too few rows for a confidence interval, or else None."""
    per_label = groups_per_label(rows, groups)
    if len(per_label) < 2:
        return "only one label occurs"
    rare = int((per_label < _FEWEST_GROUPS).sum())
    if rare <= _MOST_RARE_LABELS * len(per_label):
        return None
    return f"{rare:,} of {len(per_label):,} labels have under {_FEWEST_GROUPS} independent rows"
