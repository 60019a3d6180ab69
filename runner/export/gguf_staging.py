"""`model/` as llama.cpp's converter wants it, without a copy of its weights.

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
    """The sets of ids to try in turn, from none to every added token that is not special.

    A tokenizer does not record who added a token, and the base's own must stay in view. Those of
    `vocab.tokens`, in this stage or an earlier one, are not normalized and seldom white space.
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
    """A new token is renamed and not removed, so that the tokens after it keep their ids."""
    added = []
    for token in tokenizer["added_tokens"]:
        if token["id"] not in hidden:
            added.append(token)
        elif token["content"] not in tokenizer["model"]["vocab"]:
            added.append(token | {"content": f"[HIDDEN{token['id']}]"})
    return tokenizer | {"added_tokens": added}


def stage(model: Path, folder: Path, hidden: set[int]) -> None:
    """Fills `folder` with links to the files of `model`, and with copies of those that change."""
    config = read_json(model / "config.json")
    context = {"n_ctx": config["n_positions"]} if "n_positions" in config else {}
    changed = {"config.json": context | config}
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
