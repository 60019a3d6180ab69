"""The JSON Schema and docs/keys.md, which are generated from the recipe schema."""

import json

from runner.config.library import BUNDLED, Library
from runner.config.schema_docs import json_schema, key_reference
from runner.config.yaml_files import read_yaml


def test_the_json_schema_takes_our_recipes_and_no_typo():
    import jsonschema

    validator = jsonschema.Draft202012Validator(json.loads(json.dumps(json_schema())))
    for file in Library().options("recipe").values():
        validator.validate(read_yaml(file))
    assert not validator.is_valid({"adapter": {"rnak": 4}})


def test_the_key_reference_is_current():
    assert (BUNDLED / "docs/keys.md").read_text() == key_reference(), "run `make docs`"
