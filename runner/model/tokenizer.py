"""A run's tokenizer: loaded or trained, then given its new tokens and its chat template."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoTokenizer, PreTrainedModel, PreTrainedTokenizerFast

from runner.config.input_files import listed_tokens, series_tokens
from runner.config.schema import Model, Recipe
from runner.data.chat_format import ChatFormat
from runner.data.scan import Scan
from runner.data.templates import set_template
from runner.errors import UserError
from runner.model.base import as_config_error, hub_options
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
    trained_tokens: list[int]
    """The ids of `vocab.tokens`, new or not."""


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
    if model.source and "text_config" in hub.config_of(model):
        hub.fetch_processor(model.source[0], model.revision)
    return load_pretrained(str(own.source) if own else (model.source or [])[0], model)


def _processor_template(source: str, commit: str | None) -> str | None:
    """Some multimodal models keep their chat template only with their processor."""
    file = hub.folder_of(source, commit) / "chat_template.json"
    with as_config_error("model.source"):
        return json.loads(file.read_bytes())["chat_template"] if file.is_file() else None


def load_pretrained(source: str, model: Model) -> PreTrainedTokenizerFast:
    hub.fetch_tokenizer(source, model.revision)
    with as_config_error("model.source", source if model.revision else None):
        tokenizer = AutoTokenizer.from_pretrained(source, **hub_options(model))
    if not hasattr(tokenizer, "backend_tokenizer") or not tokenizer("a").input_ids:
        raise UserError(f"model.source: {source} has no tokenizer.json that gives offsets.")
    if not tokenizer.chat_template:
        tokenizer.chat_template = _processor_template(source, model.revision)
    if tokenizer.eos_token is None:
        raise UserError(f"model.source: the tokenizer of {source} has no EOS token.")
    return tokenizer


def _add_tokens(
    tokenizer: PreTrainedTokenizerFast, recipe: Recipe
) -> tuple[dict[int, list[int]], list[int]]:
    # A space between two values would otherwise cost a token of its own.
    tokens = [AddedToken(each, normalized=False, lstrip=True) for each in series_tokens(recipe)]
    tokens += [AddedToken(each, normalized=False) for each in listed_tokens(recipe)]
    if not tokens:
        return {}, []
    known, texts = set(tokenizer.get_vocab().values()), [token.content for token in tokens]
    spellings = tokenizer(texts, add_special_tokens=False).input_ids
    added = tokenizer.get_added_vocab()  # Added again, a special token would become a plain one.
    tokenizer.add_tokens([token for token in tokens if token.content not in added])
    ids = tokenizer.convert_tokens_to_ids(texts)
    for text, token in zip(texts, ids, strict=True):
        if (decoded := tokenizer.backend_tokenizer.decode([token], False)).strip() != text.strip():
            raise UserError(
                f"vocab.tokens: this tokenizer would write the token {text!r} as {decoded!r}, here "
                "and in any server. Leave it out; the model can spell it with the tokens it has."
            )
    new = {new: old for new, old in zip(ids, spellings, strict=True) if new not in known}
    return new, list(dict.fromkeys(ids))


def build_vocabulary(recipe: Recipe, scan: Scan, cache: Cache) -> Vocabulary:
    tokenizer, data = _base_tokenizer(recipe, scan, cache), recipe.data
    new_tokens, trained_tokens = _add_tokens(tokenizer, recipe)
    for key in () if scan.has_conversations else ("system", "template_args", "choices"):
        if getattr(data, key):
            raise UserError(f"data.{key} is for conversations, and this data is plain text.")
    name = set_template(tokenizer, data) if scan.has_conversations else None
    return Vocabulary(tokenizer, name, new_tokens, trained_tokens)


def token_warnings(recipe: Recipe, vocabulary: Vocabulary) -> Iterator[str]:
    tokenizer = vocabulary.tokenizer
    if recipe.vocab.tokens and not vocabulary.trained_tokens:
        yield f"vocab.tokens: {recipe.vocab.tokens} holds no token, so none is added."
    for token in listed_tokens(recipe)[:1]:
        ids = tokenizer(text := f"a {token}s", add_special_tokens=False).input_ids
        if (decoded := tokenizer.decode(ids, clean_up_tokenization_spaces=False)) != text:
            yield (
                f"vocab.tokens: this tokenizer changes the text around a new token, so {text!r} "
                f"is trained as, and will come back as, {decoded!r}."
            )


def stop_token_ids(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerFast, chat: bool
) -> list[int]:
    """The tokens that end a trained answer or call, then EOS, then those the model came with."""
    tokens = [*(ChatFormat(tokenizer).stop_tokens if chat else []), tokenizer.eos_token]
    ids = tokenizer.convert_tokens_to_ids(tokens)
    own = model.generation_config.eos_token_id
    ids += own if isinstance(own, list) else [own]
    return [each for each in dict.fromkeys(ids) if each is not None]
