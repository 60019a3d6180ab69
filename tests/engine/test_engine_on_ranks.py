"""Every rank makes the same calls of the engine, and gets the result of a single process."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from runner.distributed import rank_launcher
from runner.distributed.ranks import ProcessGroup
from runner.engine.engine import Engine
from runner.errors import RunFailed
from runner.generation.decoder import Decoder
from runner.generation.generator import Generator
from runner.generation.sampling import Sampling
from runner.model.loader import LoadedModel

from support import tiny
from support.gradients import CPU, alone, assert_close, by_transformers, gradients, some_rows

TWO = CPU.model_copy(update={"devices": 2})
PROMPTS = [[20, 21, 22], [30, 31], [20, 21, 22], [40]]


def generated(fail_on_rank=None):
    """Returns the answers, and how many of them each rank generated."""
    group, model, counts = ProcessGroup.join(CPU), tiny.new_model("llama"), []
    real = Decoder.run

    def counted(self, drafts, sample):
        if group.rank == fail_on_rank:
            raise RunFailed("Out of memory on a prompt.")
        counts.append(len(drafts))
        return real(self, drafts, sample)

    loaded = LoadedModel(model, tiny.tokenizer(), CPU, chat=False)
    generator = Generator(loaded, decoder=Engine(model, CPU, 99).new_decoder())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Decoder, "run", counted)
        try:
            answers = list(generator.tokens(PROMPTS, Sampling(5, temperature=1)))
        except RunFailed as error:
            answers = str(error)
    return group.gather({group.rank: (answers, sum(counts))})


def generated_twice():
    return generated(), generated(fail_on_rank=1)


def test_ranks_share_the_prompts_and_any_error():
    expected, count = generated()[0]
    assert (count, expected[0] != expected[2]) == (4, True)
    by_rank, failed = rank_launcher.run_on_each_device(generated_twice, TWO)
    assert by_rank == {0: (expected, 3), 1: (expected, 1)}
    assert [answers for answers, _ in failed.values()] == ["Out of memory on a prompt."] * 2


def with_lora(kind):
    config = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    model = tiny.new_model(kind)
    torch.manual_seed(0)
    return get_peft_model(model, config)


def step_on_a_sharded_base():
    ProcessGroup.join(CPU)
    results = {}
    for kind in ("llama", "untied"):
        model = with_lora(kind)
        trained = {weight for weight in model.parameters() if weight.requires_grad}
        options = {"mesh": init_device_mesh("cpu", (2,)), "ignored_params": trained}
        for module in [*model.get_decoder().layers, model]:
            fully_shard(module, **options)
        result = Engine(model, CPU, 4096).gradients(alone(some_rows()), 0, torch.Tensor.backward)
        results[kind] = result.loss, {name: x.numpy() for name, x in gradients(model).items()}
    return results


def test_a_step_goes_through_the_hooks_of_a_sharded_base():
    results = rank_launcher.run_on_each_device(step_on_a_sharded_base, TWO)
    for kind, (loss, arrays) in results.items():
        actual = loss, {name: torch.from_numpy(array) for name, array in arrays.items()}
        assert_close(actual, by_transformers(with_lora(kind), some_rows()))
