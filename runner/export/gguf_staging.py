"""Prepares a view of `model/` for llama.cpp's converter, without copying the weights.

The converter recognises a tokenizer by the ids that it gives to a fixed text, which holds emoji,
digits and words. An added token that occurs in that text changes the ids, so such tokens can be
hidden from the converter. They are put back when the file's vocabulary is corrected.
"""

import json
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerFast

from runner.runs.folder import read_json


def tokens_to_hide(tokenizer: PreTrainedTokenizerFast) -> list[set[int]]:
    """Returns the sets of added token ids to hide from llama.cpp's converter, in the order to try.

    They range from no token to every added token that is not special. The base model's own added
    tokens must stay visible, but a tokenizer does not record who added a token. The sets assume
    that the tokens which `vocab.tokens` added, in this run or in a run that it builds on, are
    unnormalized and seldom white space.
    """
    plain = {n: token for n, token in tokenizer.added_tokens_decoder.items() if not token.special}
    verbatim = {number for number, token in plain.items() if not token.normalized}
    spaces = {number for number, token in plain.items() if not token.content.strip(" \t\r\n▁")}
    attempts: list[set[int]] = []
    for hidden in (set[int](), verbatim - spaces, verbatim, plain.keys() - spaces, set(plain)):
        if hidden not in attempts:
            attempts.append(hidden)
    return attempts


def _tokenizer_without(tokenizer: dict[str, Any], hidden: set[int]) -> dict[str, Any]:
    """Returns the content of a `tokenizer.json` without the added tokens that have these ids.

    A token outside the base vocabulary is renamed instead, so that later tokens keep their ids.
    """
    added = []
    for token in tokenizer["added_tokens"]:
        if token["id"] not in hidden:
            added.append(token)
        elif token["content"] not in tokenizer["model"]["vocab"]:
            added.append(token | {"content": f"[HIDDEN{token['id']}]"})
    return tokenizer | {"added_tokens": added}


def stage(model: Path, folder: Path, hidden: set[int]) -> None:
    """Creates `folder` as the input of llama.cpp's converter, without the tokens named `hidden`.

    It holds links to the files of `model`, and edited copies of the few files that must differ.
    """
    config = read_json(model / "config.json")
    if "n_positions" in config:  # The converter reads GPT-2's context length from `n_ctx`.
        config = {"n_ctx": config["n_positions"]} | config
    changed = {"config.json": config}
    if hidden:
        changed["tokenizer.json"] = _tokenizer_without(read_json(model / "tokenizer.json"), hidden)
        # Transformers would add the tokens again from either of these older lists.
        settings = read_json(model / "tokenizer_config.json")
        settings.pop("added_tokens_decoder", None)
        changed |= {"tokenizer_config.json": settings, "added_tokens.json": {}}
    folder.mkdir()
    for file in model.iterdir():
        if file.name not in changed:
            (folder / file.name).symlink_to(file.resolve())
    for name, content in changed.items():
        (folder / name).write_text(json.dumps(content), encoding="utf-8")
