"""A run's tokenizer: loaded or trained, then given its new tokens and its chat template."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoTokenizer, PreTrainedModel, PreTrainedTokenizerFast

from runner.config.inputs import listed_tokens, series_tokens, template_setting
from runner.config.schema import Model, Recipe
from runner.console import log
from runner.data.chat import ChatRenderer
from runner.data.scan import Scan
from runner.data.templates import choose_template
from runner.errors import UserError
from runner.model.base import blaming, hub_options
from runner.runs import hub
from runner.runs.cache import Cache

END_OF_TEXT = "<|endoftext|>"


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: PreTrainedTokenizerFast
    template: str | None
    """The name of the chat template; None when the data holds no conversation."""
    new_tokens: dict[int, list[int]]
    """Each added token's id, with the ids that used to spell it."""


def _training_texts(scan: Scan) -> Iterator[str]:
    for _, row, held_out in scan.rows():
        if not held_out:
            yield from [turn["content"] for turn in row.messages or []] or [row.text]


def _trained_tokenizer(scan: Scan, size: int, cache: Cache) -> PreTrainedTokenizerFast:
    def train(folder: Path) -> None:
        backend = Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(
            vocab_size=size,
            special_tokens=[END_OF_TEXT],
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        backend.train_from_iterator(_training_texts(scan), trainer)
        backend.save(str(folder / "tokenizer.json"))

    file = cache.folder("tokenizer", [scan.folder.name, size], train) / "tokenizer.json"
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_file(str(file)),
        bos_token=END_OF_TEXT,
        eos_token=END_OF_TEXT,
        pad_token=END_OF_TEXT,
    )


def _base_tokenizer(recipe: Recipe, scan: Scan, cache: Cache) -> PreTrainedTokenizerFast:
    model, own = recipe.model, recipe.model.tokenizer
    if own and own.vocab_size and not own.source:
        return _trained_tokenizer(scan, own.vocab_size, cache)
    return load_pretrained(str(own.source) if own else (model.source or [])[0], model)


def load_pretrained(source: str, model: Model) -> PreTrainedTokenizerFast:
    hub.fetch_tokenizer(source, model.revision)
    with blaming("model.source", source if model.revision else None):
        tokenizer = AutoTokenizer.from_pretrained(source, **hub_options(model))
    if not hasattr(tokenizer, "backend_tokenizer") or not tokenizer("a").input_ids:
        raise UserError(f"model.source: {source} has no tokenizer.json that gives offsets.")
    if tokenizer.eos_token is None:
        raise UserError(f"model.source: the tokenizer of {source} has no EOS token.")
    return tokenizer


def _add_tokens(tokenizer: PreTrainedTokenizerFast, recipe: Recipe) -> dict[int, list[int]]:
    # A space between two values would otherwise cost a token of its own.
    tokens = [AddedToken(each, normalized=False, lstrip=True) for each in series_tokens(recipe)]
    tokens += [AddedToken(each, normalized=False) for each in listed_tokens(recipe)]
    if not tokens:
        if recipe.vocab.tokens:
            log.warning(f"vocab.tokens: {recipe.vocab.tokens} holds no token, so none is added.")
        return {}
    known, texts = set(tokenizer.get_vocab().values()), [token.content for token in tokens]
    spellings = tokenizer(texts, add_special_tokens=False).input_ids
    tokenizer.add_tokens(tokens)
    ids = tokenizer.convert_tokens_to_ids(texts)
    return {new: old for new, old in zip(ids, spellings, strict=True) if new not in known}


def build_vocabulary(recipe: Recipe, scan: Scan, cache: Cache) -> Vocabulary:
    tokenizer = _base_tokenizer(recipe, scan, cache)
    new_tokens, name = _add_tokens(tokenizer, recipe), None
    if scan.has_conversations:
        name, tokenizer.chat_template = choose_template(tokenizer, template_setting(recipe.data))
    return Vocabulary(tokenizer, name, new_tokens)


def stop_token_ids(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerFast, chat: bool
) -> list[int]:
    """The token that ends a trained answer, then EOS, then those that the model came with."""
    tokens = [ChatRenderer(tokenizer).stop_token if chat else None, tokenizer.eos_token]
    ids = tokenizer.convert_tokens_to_ids(list(filter(None, tokens)))
    own = model.generation_config.eos_token_id
    ids += own if isinstance(own, list) else [own]
    return [each for each in dict.fromkeys(ids) if each is not None]
