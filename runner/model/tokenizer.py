"""Loads or trains a run's tokenizer, and gives it the recipe's new tokens and chat template."""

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
    """A run's tokenizer, with a record of the chat template and the tokens that it was given."""

    tokenizer: PreTrainedTokenizerFast
    template: str | None
    """The name of the chat template, or None if the data holds no conversations."""
    new_tokens: dict[int, list[int]]
    """Maps each added token's id to the ids that the original tokenizer splits its text into."""
    trained_tokens: list[int]
    """The ids of the tokens whose embedding rows are trained, whether they are new or not."""


def _training_texts(scan: Scan) -> Iterator[str | None]:
    """Yields the text of each training row, or of each of its messages, to train a tokenizer on."""
    for _, row, held_out in scan.rows():
        if held_out:
            continue
        if row.messages:
            yield from (message["content"] for message in row.messages)
        else:
            yield row.text


def _trained_tokenizer(scan: Scan, size: int, cache: Cache) -> PreTrainedTokenizerFast:
    """Returns a byte-level BPE tokenizer of up to `size` tokens, trained on the training rows."""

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

    file = cache.folder("tokenizer", [scan.key, size], train) / "tokenizer.json"
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_file(str(file)),
        bos_token=END_OF_TEXT,
        eos_token=END_OF_TEXT,
        pad_token=END_OF_TEXT,
    )


def _base_tokenizer(recipe: Recipe, scan: Scan, cache: Cache) -> PreTrainedTokenizerFast:
    """Returns the tokenizer before tokens are added: as `model.tokenizer` says, or the model's."""
    model = recipe.model
    settings = model.tokenizer
    if settings and settings.vocab_size and not settings.source:
        return _trained_tokenizer(scan, settings.vocab_size, cache)
    if model.source and "text_config" in hub.config_of(model):
        hub.fetch_processor(model.source[0], model.revision)
    source = str(settings.source) if settings else (model.source or [])[0]
    return load_pretrained(source, model, for_images=bool(scan.images))


def _processor_template(source: str, commit: str | None) -> str | None:
    """Returns the chat template stored with the model's processor, or None if there is none.

    Some multimodal models keep their template only there, and not with their tokenizer.
    """
    file = hub.folder_of(source, commit) / "chat_template.json"
    with as_config_error("model.source"):
        return json.loads(file.read_bytes())["chat_template"] if file.is_file() else None


def load_pretrained(source: str, model: Model, for_images: bool = False) -> PreTrainedTokenizerFast:
    """Loads the tokenizer at `source`, and refuses one that gives no offsets or lacks an EOS.

    `for_images` prefers the processor's chat template, as a pipeline for images does.
    """
    hub.fetch_tokenizer(source, model.revision)
    with as_config_error("model.source", source if model.revision else None):
        tokenizer = AutoTokenizer.from_pretrained(source, **hub_options(model))
    if not hasattr(tokenizer, "backend_tokenizer") or not tokenizer("a").input_ids:
        raise UserError(f"model.source: {source} has no tokenizer.json that gives offsets.")
    if for_images or not tokenizer.chat_template:
        template = _processor_template(source, model.revision)
        tokenizer.chat_template = template or tokenizer.chat_template
    if tokenizer.eos_token is None:
        raise UserError(f"model.source: the tokenizer of {source} has no EOS token.")
    return tokenizer


def _add_tokens(
    tokenizer: PreTrainedTokenizerFast, recipe: Recipe
) -> tuple[dict[int, list[int]], list[int]]:
    """Adds the tokens of `vocab.tokens`, and those for a numeric series, to the tokenizer.

    Returns a map from each new token's id to the ids that its text was split into before, and the
    ids of all these tokens, new or not, whose embeddings are to be trained.
    """
    # Without `lstrip`, the space between two values of a series would cost a token of its own.
    tokens = [AddedToken(text, normalized=False, lstrip=True) for text in series_tokens(recipe)]
    tokens += [AddedToken(text, normalized=False) for text in listed_tokens(recipe)]
    if not tokens:
        return {}, []
    known_ids = set(tokenizer.get_vocab().values())
    texts = [token.content for token in tokens]
    spellings = tokenizer(texts, add_special_tokens=False).input_ids
    # A special token that is added a second time would become an ordinary one.
    already_added = tokenizer.get_added_vocab()
    tokenizer.add_tokens([token for token in tokens if token.content not in already_added])
    ids = tokenizer.convert_tokens_to_ids(texts)
    new_tokens = {}
    for text, token_id, spelling in zip(texts, ids, spellings, strict=True):
        decoded = tokenizer.backend_tokenizer.decode([token_id], skip_special_tokens=False)
        if decoded.strip() != text.strip():
            raise UserError(
                f"vocab.tokens: this tokenizer would write the token {text!r} as {decoded!r}, here "
                "and in any server. Leave it out; the model can spell it with the tokens it has."
            )
        if token_id not in known_ids:
            new_tokens[token_id] = spelling
    return new_tokens, list(dict.fromkeys(ids))


def build_vocabulary(recipe: Recipe, scan: Scan, cache: Cache) -> Vocabulary:
    """Builds the run's tokenizer, with its new tokens and, for chat data, its chat template."""
    tokenizer = _base_tokenizer(recipe, scan, cache)
    new_tokens, trained_tokens = _add_tokens(tokenizer, recipe)
    if scan.has_conversations:
        template = set_template(tokenizer, recipe.data)
        return Vocabulary(tokenizer, template, new_tokens, trained_tokens)
    for key in ("system", "template_args", "choices", "schema"):
        if getattr(recipe.data, key):
            raise UserError(f"data.{key} is for conversations, and this data is plain text.")
    return Vocabulary(tokenizer, None, new_tokens, trained_tokens)


def token_warnings(recipe: Recipe, vocabulary: Vocabulary) -> Iterator[str]:
    """Yields a warning if `vocab.tokens` adds nothing, or a new token alters the text near it."""
    tokenizer = vocabulary.tokenizer
    if recipe.vocab.tokens and not vocabulary.trained_tokens:
        yield f"vocab.tokens: {recipe.vocab.tokens} holds no token, so none is added."
    if tokens := listed_tokens(recipe):
        text = f"a {tokens[0]}s"
        ids = tokenizer(text, add_special_tokens=False).input_ids
        decoded = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        if decoded != text:
            yield (
                f"vocab.tokens: this tokenizer changes the text around a new token, so {text!r} "
                f"is trained as, and will come back as, {decoded!r}."
            )


def stop_token_ids(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerFast, chat: bool
) -> list[int]:
    """Returns the ids of the tokens at which generation stops, without duplicates.

    They are, in order: the chat template's stop tokens if `chat` is true, the tokenizer's EOS
    token, and the stop tokens in the model's generation config.
    """
    template_stops = ChatFormat(tokenizer).stop_tokens if chat else []
    ids = tokenizer.convert_tokens_to_ids([*template_stops, tokenizer.eos_token])
    model_stops = model.generation_config.eos_token_id
    ids += model_stops if isinstance(model_stops, list) else [model_stops]
    return [token_id for token_id in dict.fromkeys(ids) if token_id is not None]
