"""Divides the prompts of a generation job between the ranks of a run."""

from collections.abc import Callable, Iterator

from torch import Tensor

from runner.config.schema import Hardware
from runner.distributed.ranks import ProcessGroup
from runner.generation.decoder import Decoder, SampleTokens
from runner.generation.sampling import SequenceState
from runner.model.shards import shards_of
from runner.model.traits import CausalLM


class SharedDecoder(Decoder):
    """A decoder that every rank calls with the same sequences, and that finishes them on all ranks.

    `before_run` is called at the start of each `run`, to undo the model's set-up for training.
    `between_batches` is called equally often on all ranks, and may raise to stop the job.
    """

    def __init__(
        self,
        model: CausalLM,
        hardware: Hardware,
        group: ProcessGroup,
        before_run: Callable[[], None],
        between_batches: Callable[[], None],
    ) -> None:
        super().__init__(model, hardware)
        self.ranks = group.size
        self._group = group
        self._before_run = before_run
        self._between_batches = between_batches

    def run(
        self, sequences: list[SequenceState], sample: SampleTokens
    ) -> Iterator[list[SequenceState]]:
        """Generates this rank's share of the sequences, and copies in the other ranks' results.

        Sequences with the same prompt go to the same rank, so that the prompt is computed once.
        """
        self._before_run()
        run_locally = super().run
        if self.ranks == 1:

            def sample_or_stop(batch: list[SequenceState], logits: Tensor) -> None:
                self._between_batches()
                sample(batch, logits)

            yield from run_locally(sequences, sample_or_stop)
            return
        self._between_batches()
        prompts = list(dict.fromkeys(tuple(sequence.prompt) for sequence in sequences))
        local_prompts = set(prompts[self._group.rank :: self.ranks])
        local = {
            number: sequence
            for number, sequence in enumerate(sequences)
            if tuple(sequence.prompt) in local_prompts
        }

        def finish_local_sequences() -> dict[int, SequenceState]:
            if shards := shards_of(self._model):
                shards.keep_root()
            try:
                list(run_locally(list(local.values()), sample))
            finally:
                if shards:
                    shards.finish()
            return local

        for number, finished in self._group.run_and_gather(finish_local_sequences).items():
            vars(sequences[number]).update(vars(finished))
        yield sequences
