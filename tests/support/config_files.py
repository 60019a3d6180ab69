"""Writes config files for a test, and composes them with the runner and with plain Hydra."""

import shutil
from pathlib import Path

import hydra
import pytest
from omegaconf import OmegaConf

from runner.config.compose import compose
from runner.config.library import BUNDLED
from runner.errors import UserError


def save(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def refusal(*arguments):
    with pytest.raises(UserError) as caught:
        compose(arguments)
    return str(caught.value)


def plain_folder():
    """Returns one folder with the bundled options and those of ./conf, as plain Hydra wants it."""
    folder = Path("plain").absolute()
    for source in (BUNDLED / "conf", Path("conf")):
        shutil.copytree(source, folder, dirs_exist_ok=True)
    return folder


def plain_hydra(folder, config_name, overrides, resolve=True):
    with hydra.initialize_config_dir(str(folder), version_base="1.3"):
        return OmegaConf.to_container(hydra.compose(config_name, list(overrides)), resolve=resolve)
