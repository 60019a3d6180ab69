"""A run whose only step is a warm-up step learns nothing, and says so."""


def test_one_step_with_a_warm_up_gives_a_warning(cli, basics):
    for command in ([], ["check"]):
        one = [*command, *basics, "train.max_steps=1"]
        assert "nothing will be learnt" in cli(*one, "train.warmup_ratio=0.01").err
        assert "nothing will be learnt" not in cli(*one).err
