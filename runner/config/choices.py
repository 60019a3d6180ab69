"""What a command's choices of a recipe and of options, such as `adapter=dora`, compose to."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from hydra.core.override_parser.types import Override

from runner.config import keys
from runner.config.defaults_list import (
    ConfigFile,
    choice_argument,
    compose_files,
    list_files,
    option_names,
)
from runner.config.interpolation import variables_read_by
from runner.config.library import BUNDLED, PRIMARY, Library
from runner.config.overrides import is_for_hydra
from runner.config.precedence import COMMAND_LINE, Layer, Layers
from runner.errors import UserError

_RATE = "train.learning_rate"
# Without an option of one of these groups, a recipe has no such thing rather than the default one.
_OPTIONAL_GROUPS = ("adapter", "tracker")


def _is_bundled(file: ConfigFile) -> bool:
    return bool(file.path and file.path.is_relative_to(BUNDLED / "conf"))


def _has_option(group: str, files: Sequence[ConfigFile]) -> bool:
    return any(file.config_path.startswith(f"{group}/") for file in files)


class Choices:
    """The files that a command chooses, composed by Hydra and put in the runner's precedence."""

    def __init__(self, library: Library, overrides: Sequence[Override]) -> None:
        """`overrides` are those that choose options, and those that set Hydra's own keys."""
        self._library = library
        self._overrides = overrides
        self.arguments = [
            str(override.input_line)
            if is_for_hydra(override)
            else choice_argument(override, library)
            for override in overrides
        ]
        """The overrides as Hydra is given them."""
        self._chosen = {
            f"{override.key_or_group}/{name}": override
            for override in overrides
            if not (is_for_hydra(override) or override.is_delete())
            for name in option_names(override, library)
        }
        """The override that chose each option, by a path such as `adapter/dora`."""
        self.by_hydra = compose_files(library, self.arguments)
        self._files_by_arguments = {tuple(self.arguments): self.by_hydra.files}
        settings = {key: value for key, value in self.by_hydra.settings.items() if key != "hydra"}
        self.layers = Layers(settings, list(map(self._layer_of, self.by_hydra.files)))
        self._name_after_file()
        self._let_options_win()
        self._keep_adapter_settings()
        self._apply_deletions()
        self.layers.ignore_defaults_of_mandatory_keys()
        # With this layer, a refusal of one of Hydra's own settings can name the command line.
        of_hydra = {
            each.key_or_group.replace("/", "."): "" for each in overrides if is_for_hydra(each)
        }
        self.layers.layers.append(Layer(COMMAND_LINE, of_hydra))

    def _layer_of(self, file: ConfigFile) -> Layer:
        paths = (file.config_path, *file.included_by)
        choices = [self._chosen[path] for path in paths if path in self._chosen]
        options = [str(each.input_line) for each in choices if each.key_or_group != "recipe"]
        return Layer(
            name=str(file.path or file.config_path),
            settings=file.settings,
            is_recipe=file.is_recipe,
            is_bundled=_is_bundled(file),
            choice=options[0] if options else None,
        )

    def _files_without_choice_of(self, *groups: str) -> list[ConfigFile]:
        """Returns the files that Hydra would merge if the command chose from none of the groups."""
        others = tuple(
            argument
            for override, argument in zip(self._overrides, self.arguments, strict=True)
            if override.key_or_group not in groups
        )
        if others not in self._files_by_arguments:
            self._files_by_arguments[others] = []
            with suppress(UserError):  # The files may demand a choice, with `???`.
                self._files_by_arguments[others] = list_files(self._library, others)
        return self._files_by_arguments[others]

    def _name_after_file(self) -> None:
        """Names the run after its recipe's file, or its primary config's, unless that sets a name.

        A recipe does not inherit the name of a recipe that it extends.
        """
        files = self.by_hydra.files
        named = [file for file in files if file.is_recipe and file.config_path in self._chosen]
        if not (named or "name" in self.layers.settings or self._library.config_name == PRIMARY):
            named = [file for file in files if file.config_path == self._library.config_name]
        if named and named[-1].path and "name" not in named[-1].settings:
            self.layers.settings["name"] = named[-1].path.stem

    def _let_options_win(self) -> None:
        """Merges the command line's options again, as Hydra lets the recipe win over them."""
        if any(file.is_recipe for file in self.by_hydra.files):
            chosen = [layer for layer in self.layers.layers if layer.choice]
            self.layers.layers = [layer for layer in self.layers.layers if not layer.choice]
            for layer in chosen:
                self.layers.put_on_top(layer)

    def _keep_adapter_settings(self) -> None:
        """Keeps the rank and targets of the option that a bundled adapter replaces.

        The bundled adapters name only a method. If `adapter=dora` on the command line dropped the
        targets of `all_linear`, it would train other layers than the recipe it is compared with.
        """
        chosen = [
            file
            for file in self.by_hydra.files
            if file.config_path in self._chosen and file.config_path.startswith("adapter/")
        ]
        if not (chosen and all(map(_is_bundled, chosen))):
            return
        for file in reversed(self._files_without_choice_of("adapter")):
            if file.config_path.startswith("adapter/") and "adapter" in file.settings:
                kept = {"adapter": file.settings["adapter"]}
                self.layers.put_beneath(Layer(str(file.path), kept, is_bundled=_is_bundled(file)))

    def _apply_deletions(self) -> None:
        """Lets `~tracker` mean no tracker, and refuses to delete an option that is not chosen."""
        deletions = {each.key_or_group: each for each in self._overrides if each.is_delete()}
        for group, override in deletions.items():
            is_group = self._library.is_choice(override)
            if is_group and not _has_option(group, self._files_without_choice_of(group)):
                raise UserError(f"{override.input_line}: no option of {group} is chosen.")
        for group in _OPTIONAL_GROUPS:
            none = {group: {"kind": "none"}}
            if group in deletions:
                choice = deletions[group].input_line
                self.layers.put_on_top(Layer(COMMAND_LINE, none, choice=choice))
            elif not _has_option(group, self.by_hydra.files):
                self.layers.put_beneath(Layer(PRIMARY, none))

    def _is_rate_for_prodigy(self, origin: Layer) -> bool | None:
        """Returns whether the learning rate in a file was written for Prodigy, or None if unknown.

        A rate that the recipe has by itself goes with the recipe's own optimizer. Any other goes
        with the optimizer that the files choose, and not with one on the command line.
        """
        groups = {override.key_or_group for override in self._chosen.values()} - {"recipe"}
        files = self._files_without_choice_of(*groups)
        if origin.name not in [str(file.path) for file in files]:
            files = self._files_without_choice_of("optimizer")
        kinds = [kind for file in files if (kind := keys.get(file.settings, "optimizer.kind"))]
        return kinds[-1] == "prodigy" if kinds else None

    def rate_problems(self, layers: Layers) -> Iterator[tuple[str, str]]:
        """Reports a learning rate that was meant for another optimizer than the chosen one.

        Prodigy's rates are near 1 and AdamW's near 1e-4, so neither may inherit the other's.
        `layers` end with the command line's overrides of keys.
        """
        has_prodigy = keys.get(layers.settings, "optimizer.kind") == "prodigy"
        rate = keys.get(layers.settings, _RATE)
        origin = layers.origin(_RATE)
        if origin is None or rate is None:
            is_inherited = has_prodigy
        elif (
            origin.name == COMMAND_LINE
            or (origin.choice or "").startswith("optimizer=")
            or variables_read_by({_RATE: rate}) & layers.layers[-1].flat.keys()
        ):
            is_inherited = False
        else:
            is_inherited = self._is_rate_for_prodigy(origin) not in (None, has_prodigy)
        if is_inherited:
            name, usual = ("Prodigy", "1") if has_prodigy else ("AdamW", "2e-4")
            yield _RATE, f"{name} needs a rate of its own, so type one, such as {_RATE}={usual}."
