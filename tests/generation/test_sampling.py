"""Sampling for a whole batch, against a calculation for one row at a time."""

import numpy as np
import pytest
import torch

from runner.generation.decoding_settings import Sampling
from runner.generation.sampling import SequenceState, sample_next_tokens


@pytest.mark.parametrize("seed", range(20))
def test_each_row_gets_its_own_choices_penalty_and_confidence(seed):
    random = np.random.default_rng(seed)
    logits = torch.from_numpy(random.normal(size=(6, 12))).float()
    sequences, expected = [], []
    for row in logits:
        prompt = random.integers(12, size=random.integers(1, 9)).tolist()
        allowed = random.permutation(12)[: random.choice([0, 2, 3, 7])].tolist()
        sequences.append(SequenceState(prompt, 5, random, [[token] for token in allowed]))
        scores = row.tolist()
        for token in set(prompt):
            scores[token] *= 3 if scores[token] < 0 else 1 / 3
        best = max(allowed or range(12), key=scores.__getitem__)
        share = float(row[best].exp() / row[allowed].exp().sum()) if allowed else 1
        expected.append(([best], pytest.approx(share)))
    sample_next_tokens(sequences, logits, Sampling(temperature=0, repetition_penalty=3.0), [])
    assert [(sequence.written, sequence.confidence) for sequence in sequences] == expected
