"""A run whose model is sharded over CPU ranks gives what one process gives."""

import pytest

from support.ranks import STEADY, assert_matches, sharded


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("adapter", ["all_linear", "none"])
@pytest.mark.parametrize("kind", ["llama", "untied", "mixtral"])
@pytest.mark.sampled(3)
def test_each_step_equals_that_of_one_process(train, models, kind, adapter, ranks):
    # 20 rows in steps of 19 leave a step with fewer rows than ranks.
    settings = [*STEADY, f"model.source={models(kind)}", f"adapter={adapter}"]
    settings += ["train.batch_size=19", "train.max_steps=4"]
    assert_matches(train(*settings, *sharded(ranks)), train(*settings))
