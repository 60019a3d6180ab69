"""Each objective's loss and gradients against TRL's, on one batch, in micro-batches of any size."""

import copy
from functools import cache

import numpy as np
import pytest
import torch
import trl
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st
from trl.experimental import cpo, orpo

from runner.data.batches import share_prefixes
from runner.data.store import Example, Group
from runner.distributed import rank_launcher
from runner.distributed.ranks import ProcessGroup
from runner.engine import objectives
from runner.engine.engine import Engine
from runner.model.memory import LOGITS_PER_CHUNK
from runner.scoring.reference import sums_of, with_references

from support import tiny, trl_on_cpu
from support.gradients import CPU, gradients

trl_on_cpu.install()
OURS = {
    "dpo": objectives.Dpo(0.1),
    "orpo": objectives.Orpo(0.3),
    "simpo": objectives.Simpo(2.0, 0.5),
    "grpo": objectives.Grpo(0, 0.7),
    "grpo_kl": objectives.Grpo(0.2, 1.0),
}
REWARDS = np.array([[1, 0, 0, 0.5], [0.1] * 4, [2, 2, -1, 0], [0, 0, 0, 1], [3, 1, 2, 1]])
QUIET = {"report_to": "none", "use_cpu": True, "bf16": False, "gradient_checkpointing": False}


def texts(answers, lengths=(11, 12, 30, 10, 14)):
    """Prompts that open alike, each with answers of which some do too."""
    rng = np.random.RandomState(0)
    prefix = rng.randint(9, 300, 10).tolist()
    for length in lengths:
        own = [
            [*rng.randint(9, 300, rng.choice([0, 2, 7, 19])).tolist(), 1] for _ in range(answers)
        ]
        own[1] = [*own[0][:-1][:3], 5, *own[1]]
        own[3:] = own[:1] * len(own[3:])
        yield (prefix + rng.randint(9, 300, 20).tolist())[:length], own


def example(prompt, answer, **more):
    return Example(np.array(prompt + answer), np.array([-100] * len(prompt) + answer), **more)


def models(frozen_head):
    """A reference, and a policy that has moved away from it."""
    reference = tiny.new_model("untied")
    policy = copy.deepcopy(reference)
    for weight in policy.parameters():
        weight.data += 0.01 * torch.randn_like(weight)
    policy.lm_head.requires_grad_(not frozen_head)
    return policy, reference


def ours(name, frozen_head, tokens_per_pass, padded=False, batch=None):
    (policy, reference), objective = models(frozen_head), OURS[name]
    start = Engine(reference, CPU, tokens_per_pass, padded)
    if name.startswith("grpo"):
        groups = []
        for (prompt, own), rewards in zip(texts(4), REWARDS, strict=True):
            scored = zip(own, objectives.advantages_of(rewards), strict=True)
            groups.append(Group(tuple(example(prompt, x, advantage=a) for x, a in scored), True))
        groups = [with_references(*each) for each in start.log_probs(groups)]
    else:
        groups = [Group(tuple(example(p, x) for x in own)) for p, own in batch or texts(2)]
        groups = list(map(with_references, groups, sums_of(start, groups)))
    step = Engine(policy, CPU, tokens_per_pass, padded, objective=objective)
    return step.gradients(groups, 0, torch.Tensor.backward).loss, gradients(policy)


def trl_dpo(policy, reference, folder):
    rows = [{"prompt_ids": p, "chosen_ids": a, "rejected_ids": b} for p, (a, b) in texts(2)]
    trainer = trl.DPOTrainer(
        policy,
        reference,
        trl.DPOConfig(folder, beta=0.1, **QUIET),
        train_dataset=Dataset.from_list([{"prompt": "a", "chosen": "b", "rejected": "c"}]),
        processing_class=tiny.tokenizer(),
    )
    return trainer.compute_loss(policy.train(), trainer.data_collator(rows))


def trl_without_reference(trainer_class, config, policy, batch):
    trainer = trainer_class(
        policy,
        args=config,
        train_dataset=Dataset.from_list([{"prompt": "a", "chosen": " b", "rejected": " c"}]),
        processing_class=tiny.tokenizer(),
    )
    inputs = {}
    for number, side in enumerate(("chosen", "rejected")):
        rows = [example(prompt, own[number]) for prompt, own in batch]
        padded = tiny.padded_batch([(row.input_ids, row.labels) for row in rows])
        inputs |= {f"{side}_{name}": each for name, each in padded.items()}
    return trainer.get_batch_loss_metrics(policy.train(), inputs)[0], inputs


def trl_orpo(policy, folder, batch):
    config = orpo.ORPOConfig(folder, beta=0.3, **QUIET)
    return trl_without_reference(orpo.ORPOTrainer, config, policy, batch)


def trl_orpo_without_the_prompt(policy, reference, folder):
    loss, inputs = trl_orpo(policy, folder, list(texts(2)))
    ids, mask, labels = (inputs[f"chosen_{x}"] for x in ("input_ids", "attention_mask", "labels"))
    whole, answers = (
        policy(ids, mask, labels=x).loss for x in (ids.where(mask == 1, -100), labels)
    )
    return loss - whole + answers


def trl_simpo(policy, reference, folder):
    config = cpo.CPOConfig(folder, loss_type="simpo", cpo_alpha=0, beta=2.0, **QUIET)
    return trl_without_reference(cpo.CPOTrainer, config, policy, list(texts(2)))[0]


def trl_grpo(policy, reference, folder, objective):
    samples = [(prompt, answer) for prompt, own in texts(4) for answer in own]
    prompts, answers = map(list, zip(*samples, strict=True))
    rows = [{"prompt": "a"}] * len(samples)
    reference.save_pretrained(folder)
    policy.config._name_or_path = str(folder)  # TRL loads its reference from there.
    settings = {"beta": objective.beta, "temperature": objective.temperature, "num_generations": 4}
    trainer = trl.GRPOTrainer(
        policy,
        lambda **unused: REWARDS.flatten().tolist(),
        trl.GRPOConfig(folder, per_device_train_batch_size=len(rows), **settings, **QUIET),
        Dataset.from_list(rows),
        processing_class=tiny.tokenizer(),
        rollout_func=lambda *_: {
            "prompt_ids": prompts,
            "completion_ids": answers,
            "logprobs": None,
        },
    )
    trainer.current_gradient_accumulation_steps = 1
    return trainer.compute_loss(policy.train(), trainer._generate_and_score_completions(rows))


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    @cache
    def find(name, frozen_head):
        both, folder = models(frozen_head), str(tmp_path_factory.mktemp("trl"))
        on_pairs = {"dpo": trl_dpo, "orpo": trl_orpo_without_the_prompt, "simpo": trl_simpo}
        loss = (
            on_pairs[name](*both, folder)
            if name in on_pairs
            else trl_grpo(*both, folder, OURS[name])
        )
        loss.backward()
        return loss.item(), gradients(both[0])

    return find


def assert_close(actual, expected):
    assert max(each.abs().max() for each in expected[1].values()) > 1e-2
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("frozen_head", [False, True])
@pytest.mark.parametrize("name", OURS)
def test_any_micro_batches_gives_trls_loss_and_gradients(name, frozen_head, theirs, monkeypatch):
    monkeypatch.setitem(LOGITS_PER_CHUNK, "cpu", 2000)
    for padded in (False, True):
        for tokens_per_pass in (1, 70, 130, 4096):
            assert_close(
                ours(name, frozen_head, tokens_per_pass, padded), theirs(name, frozen_head)
            )


def test_with_no_prompt_to_train_orpo_is_trls_own(tmp_path):
    batch, (policy, _) = list(texts(2, lengths=[1] * 5)), models(True)
    (loss := trl_orpo(policy, str(tmp_path), batch)[0]).backward()
    assert_close(ours("orpo", True, 40, batch=batch), (loss.item(), gradients(policy)))


def on_a_rank():
    assert ProcessGroup.join(CPU).size == 2
    found = {name: ours(name, True, 70) for name in OURS}
    return {name: (x, {n: g.numpy() for n, g in each.items()}) for name, (x, each) in found.items()}


def test_two_ranks_give_trls_loss_and_gradients(theirs):
    found = rank_launcher.run_on_each_device(on_a_rank, CPU.model_copy(update={"devices": 2}))
    for name, (loss, each) in found.items():
        assert_close((loss, {n: torch.from_numpy(g) for n, g in each.items()}), theirs(name, True))


class SquaredGap(objectives.Objective):
    """A toy that the step has never heard of."""

    def loss(self, groups, log_probs):
        first, second = torch.stack([row.mean() for row in log_probs]).view(-1, 2).T
        return {"loss": (first - second - 1).square().sum()}


PAIRS = [Group(tuple(example(prompt, each) for each in own)) for prompt, own in texts(2)]


def toy_step(tokens_per_pass=70):
    ProcessGroup.join(CPU)
    step = Engine(policy := models(False)[0], CPU, tokens_per_pass, objective=SquaredGap())
    loss = step.gradients(PAIRS, 0, torch.Tensor.backward).loss
    return loss, {name: each.numpy() for name, each in gradients(policy).items()}


def test_a_new_objective_needs_nothing_of_the_step():
    policy, _ = models(False)
    rows = (tiny.padded_batch([(x.input_ids, x.labels)]) for pair in PAIRS for x in pair.rows)
    by_transformers = [-policy(**row).loss for row in rows]
    (loss := SquaredGap().loss(PAIRS, by_transformers)["loss"] / len(PAIRS)).backward()
    expected = loss.item(), gradients(policy)
    on_two = rank_launcher.run_on_each_device(toy_step, CPU.model_copy(update={"devices": 2}))
    for found, each in [on_two, *map(toy_step, (1, 70, 4096))]:
        assert_close((found, {name: torch.from_numpy(x) for name, x in each.items()}), expected)


@pytest.mark.parametrize(("frozen_head", "times"), [(True, 1), (False, 2)])
def test_a_pair_computes_its_prompt_once_and_a_frozen_head_once(frozen_head, times):
    (policy, _), seen = models(frozen_head), {"body": 0, "head": 0}
    for name, layer in (("body", policy.model.norm), ("head", policy.lm_head)):
        layer.register_forward_hook(
            lambda *call, name=name: seen.update({name: seen[name] + call[2].shape[-2]})
        )
    pair = Group((example([*range(9, 29)], [40, 41, 1]), example([*range(9, 29)], [50, 1])))
    Engine(policy, CPU, 99, objective=OURS["simpo"]).gradients([pair], 0, torch.Tensor.backward)
    # The model's own forward gives the head one further token.
    assert seen == {"body": 20 + 2 + 1, "head": 5 * times + 1}


def test_orpo_stays_finite_on_an_answer_that_is_certain():
    values = [torch.zeros(2, requires_grad=True), torch.full([2], -1.0)]
    loss = OURS["orpo"].loss([Group((example([5], [6, 1]),) * 2)], values)["loss"]
    assert (loss.isfinite(), torch.autograd.grad(loss, values[0])[0].isfinite().all()) == (1, 1)


ROWS = st.lists(st.sampled_from([0, 1, 256]), min_size=1, max_size=12).map(np.array)


@given(st.lists(ROWS, min_size=1, max_size=12), st.integers(0, 9))
def test_each_prefix_is_computed_once_and_serves_the_rows_that_have_it(ends, prefix):
    rows = [np.append([7] * prefix, row) for row in ends]
    computed, places = share_prefixes(rows)
    pasts = [tuple(row[: end + 1]) for row in rows for end in range(len(row))]
    kept = [past for past, is_computed in zip(pasts, computed, strict=True) if is_computed]
    assert [kept[place] for place in places] == pasts
    assert len(kept) == len(set(pasts))
