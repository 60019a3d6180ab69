"""A decoding loop for a server, in which sequences join and leave the batch at any step."""

import os
from collections import deque
from collections.abc import Callable
from itertools import accumulate

import torch

from runner.config.schema import Hardware
from runner.generation.decoder import Decoder, SampleTokens, reach_of, without_gaps
from runner.generation.sampling import SequenceState
from runner.model import packing, runtime
from runner.model.traits import CausalLM

# The work of attention is counted in pairs of a query and a key. Reading a cached key takes as long
# as several queries, and a further call as long as this many pairs, which on a GPU is far more.
_QUERIES_PER_READ = 8
_PAIRS_PER_CALL = {"cpu": 5000, "mps": 500_000, "cuda": 5_000_000}


class ContinuousDecoder(Decoder):
    """Generates the sequences that other threads append to `waiting`, with continuous batching.

    One forward pass both continues the running sequences and reads new prompts. A new prompt starts
    from the cached row that shares the most tokens with it, such as a system prompt or a chat's
    history. A model that cannot take packed rows gets whole batches of what is waiting instead.
    """

    def __init__(self, model: CausalLM, hardware: Hardware) -> None:
        super().__init__(model, hardware)
        self.waiting = deque[SequenceState]()
        self.running: list[SequenceState] = []
        """The sequence in each row of the KV cache. An ended one stays until its row is needed."""
        self._cache = packing.empty_cache(hardware, model.device)
        self._room = self._cache_tokens()
        self._longest_packed = self._switch if self._can_pack else 0

    def forget(self) -> None:
        """Drops the running sequences and the KV cache, as is needed after an error."""
        self.running = []
        self._cache = packing.empty_cache(self._hardware, self._model.device)

    @torch.no_grad()
    def drain(self, sample: SampleTokens, before_step: Callable[[], None]) -> None:
        """Generates until no sequence is left. `before_step` may end some by setting `done`."""
        while self.waiting:
            if not self._is_packed(self.waiting[0]):
                self._run_whole_batch(sample, before_step)
                continue
            try:
                self._run_packed(sample, before_step)
            except RuntimeError as error:
                if not (runtime.is_out_of_memory(error) and self._shrink()):
                    raise

    def _is_packed(self, sequence: SequenceState) -> bool:
        return reach_of([sequence]) <= self._longest_packed and self._packs([sequence])

    def _run_whole_batch(self, sample: SampleTokens, before_step: Callable[[], None]) -> None:
        self.forget()
        before_step()
        while self.waiting and not self._is_packed(self.waiting[0]):
            self.running.append(self.waiting.popleft())
        list(self.run(self.running, sample))
        self.running = []

    def _shrink(self) -> bool:
        """Halves the batch after memory ran out. Returns False if it cannot get any smaller."""
        unfinished = [sequence for sequence in self.running if not sequence.done]
        if len(unfinished) <= 1 and self._tokens_per_pass <= 64:
            return False
        self._most_rows = max(1, len(unfinished) // 2)
        self._tokens_per_pass = max(64, self._tokens_per_pass // 2)
        self.waiting.extendleft(reversed(unfinished))
        self.forget()
        runtime.release_memory()
        return True

    def _run_packed(self, sample: SampleTokens, before_step: Callable[[], None]) -> None:
        hardware = self._hardware
        with runtime.autocast(hardware), packing.prepare(self._model, hardware, padded=False):
            before_step()
            while self._update_batch():
                self._step(sample)
                runtime.drop_shape_caches(hardware)
                before_step()

    def _fits(self, sequences: list[SequenceState]) -> bool:
        """Returns whether the KV cache has room for these sequences at their present lengths."""
        longest = max(len(sequence.prompt) + len(sequence.written) for sequence in sequences)
        rows = len(sequences)
        return rows == 1 or (rows <= self._most_rows and rows * longest <= self._room)

    def _update_batch(self) -> bool:
        """Drops ended sequences and admits waiting ones. Returns False if none is left to run.

        If the sequences have outgrown the cache, the last ones wait again, and keep their tokens.
        """
        rows = without_gaps([not sequence.done for sequence in self.running])
        batch = [self.running[row] for row in rows]
        while batch and not self._fits(batch):
            rows.pop()
            self.waiting.appendleft(batch.pop())
        cached = self._cache.lengths[rows].tolist()
        unread = sum(len(each.prompt) + len(each.written) for each in batch) - sum(cached)
        # A prompt that waits for its turn may be able to start from one that is being read now.
        while self.waiting and unread < self._tokens_per_pass:
            sequence = self.waiting[0]
            if not sequence.done:
                if not (self._is_packed(sequence) and self._fits([*batch, sequence])):
                    break
                length, row = self._longest_cached_prefix(sequence)
                batch.append(sequence)
                rows.append(row)
                cached.append(length)
                unread += len(sequence.tokens) - length
            self.waiting.popleft()
        if batch and batch != self.running:
            self.running = batch
            self._cache.select(rows, cached)
        return bool(batch)

    def _longest_cached_prefix(self, sequence: SequenceState) -> tuple[int, int]:
        """Returns how many of the sequence's first tokens are cached at most, and in which row."""
        start = sequence.tokens[:-1]  # The last token must be run, because its logits are needed.
        lengths = self._cache.lengths.tolist()
        shared = (
            (len(os.path.commonprefix([start, other.tokens[: lengths[row]]])), row)
            for row, other in enumerate(self.running)
        )
        return max(shared, default=(0, 0))

    def _step(self, sample: SampleTokens) -> None:
        """Runs one forward pass, and samples for each sequence that it has read to the end."""
        rows = [sequence.tokens for sequence in self.running]
        counts, due = [], []
        budget = self._tokens_per_pass
        for row, unread in enumerate((list(map(len, rows)) - self._cache.lengths).tolist()):
            counts.append(min(unread, max(1, budget)))
            budget -= counts[-1]
            if counts[-1] == unread:
                due.append(row)
        lengths = (self._cache.lengths + counts).tolist()
        breaks = _span_breaks(counts, lengths, _PAIRS_PER_CALL[self._hardware.device])
        ends = list(accumulate(counts))
        wanted = [ends[row] - 1 for row in due] or [0]
        logits = self._forward(self._cache, rows, counts, wanted, breaks)
        if due:
            sample([self.running[row] for row in due], logits)


def _span_breaks(counts: list[int], lengths: list[int], most_padding: int) -> list[int]:
    """Returns the rows before which attention starts anew, so that little of it is padding.

    The rows of one call are padded to its most new tokens, in `counts`, and to its longest row.
    """
    breaks = []
    start = needed = most_queries = longest = 0
    for row, (count, length) in enumerate(zip(counts, lengths, strict=True)):
        queries = count + _QUERIES_PER_READ
        most_queries, longest = max(most_queries, queries), max(longest, length)
        needed += queries * length
        if (row + 1 - start) * most_queries * longest - needed > most_padding:
            breaks.append(row)
            start, needed, most_queries, longest = row, queries * length, queries, length
    return breaks
