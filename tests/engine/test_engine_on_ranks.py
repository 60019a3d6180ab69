"""Every rank makes the same calls of the engine, and gets the result of a single process."""

import pytest

from runner.distributed import rank_launcher
from runner.distributed.ranks import ProcessGroup
from runner.engine.engine import Engine
from runner.errors import RunFailed
from runner.generation.decoder import Decoder
from runner.generation.decoding_settings import Sampling
from runner.generation.generator import Generator
from runner.model.loader import LoadedModel

from support import tiny
from support.gradients import CPU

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
