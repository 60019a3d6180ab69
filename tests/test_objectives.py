"""Objectives that the step has never heard of, against the stock model on a padded batch."""

from functools import partial

import pytest
import tiny
import torch
from test_step import CPU, assert_close, gradients, some_rows

import runner
from runner.data.store import Group
from runner.model.memory import LOGITS_PER_CHUNK
from runner.training import launch, ranks
from runner.training.objectives import CrossEntropy, Objective
from runner.training.ranks import ProcessGroup
from runner.training.step import Step


class Preference(Objective):
    """The first row of each pair should be the likelier."""

    figures = ("margin",)

    def loss(self, groups, log_probs):
        first, second = torch.stack([row.mean() for row in log_probs]).view(-1, 2).T
        margins = first - second
        return {"loss": -torch.nn.functional.logsigmoid(margins).sum(), "margin": margins.sum()}


class Reward(Objective):
    """Each pair's first row is pushed up, and its second down."""

    is_linear = True

    def loss(self, groups, log_probs):
        return {
            "loss": sum(row.sum() for row in log_probs[1::2]) / 30
            - torch.cat(log_probs[::2]).sum() / 10
        }


def pairs():
    rows = some_rows(0) + some_rows(1)
    return [Group(pair) for pair in zip(rows[::2], rows[1::2], strict=True)]


def stock(model, objective):
    batch = tiny.padded_batch(
        [(row.input_ids, row.labels) for each in pairs() for row in each.rows]
    )
    labels = batch.pop("labels")[:, 1:]
    every = model.train()(**batch).logits[:, :-1].log_softmax(-1)
    log_probs = [
        row[wanted >= 0, wanted[wanted >= 0]] for row, wanted in zip(every, labels, strict=True)
    ]
    means = {name: total / 5 for name, total in objective.loss(pairs(), log_probs).items()}
    means["loss"].backward()
    return {name: mean.item() for name, mean in means.items()}, gradients(model)


def ours(model, objective, tokens_per_pass, padded=False):
    step = Step(model, CPU, tokens_per_pass, padded, objective=objective)
    result = step.gradients(pairs(), 0, torch.Tensor.backward)
    loss, weight, _ = step.held_out(pairs()).sum(0)
    assert loss / weight == pytest.approx(result.loss, abs=1e-5)
    step.release()
    return {name: total / result.weight for name, total in result.sums.items()}, gradients(model)


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("objective", [Preference(), Reward()], ids=["preference", "reward"])
def test_any_cut_gives_the_stock_loss_and_gradients(objective, padded, monkeypatch):
    monkeypatch.setitem(LOGITS_PER_CHUNK, "cpu", 2000)
    model = tiny.new_model("untied")
    expected = stock(model, objective)
    for tokens_per_pass in (1, 70, 130, 4096):
        assert_close(ours(model, objective, tokens_per_pass, padded), expected)


@pytest.mark.parametrize(("objective", "times"), [(Reward(), 1), (Preference(), 2)])
def test_only_a_loss_that_is_not_linear_takes_the_head_twice(objective, times):
    model, tokens = tiny.new_model("untied"), []
    model.lm_head.register_forward_hook(lambda layer, given, logits: tokens.append(len(logits)))
    Step(model, CPU, 4096, objective=objective).gradients(pairs(), 0, torch.Tensor.backward)
    assert sum(tokens) == times * 76


def on_a_rank():
    assert ProcessGroup.join(CPU).size == 2
    means, found = ours(tiny.new_model("untied"), Preference(), 70)
    return means, {name: gradient.numpy() for name, gradient in found.items()}


def test_two_ranks_give_the_stock_loss_and_gradients():
    means, found = ranks.run_on_each_device(on_a_rank, CPU.model_copy(update={"devices": 2}))
    found = {name: torch.from_numpy(gradient) for name, gradient in found.items()}
    assert_close((means, found), stock(tiny.new_model("untied"), Preference()))


def test_an_objectives_figures_are_logged_as_means(basics, monkeypatch):
    class Halved(CrossEntropy):
        figures = ("half",)

        def loss(self, groups, log_probs):
            loss = super().loss(groups, log_probs)["loss"]
            return {"loss": loss, "half": loss / 2}

    monkeypatch.setattr(launch, "Step", partial(Step, objective=Halved()))
    run = runner.run(None, [*basics, "train.log_every=4"])
    assert [2 * half for half in tiny.losses(run, "half")] == pytest.approx(tiny.losses(run))
    assert len(tiny.losses(run)) == 2
