"""Seeded random JSON Schemas, each with values that are valid against it."""

NAMES = ["name", "a.b", "größe", "$ref", "x/y~", "two words", 'quo"te', "n"]
STRINGS = ["", "red fox", "é😀", 'a"b\\', "line\nbreak\x7f\x01", "</think>", "<NAME>"]
LEAVES = [
    ({"type": "string", "maxLength": 14}, STRINGS),
    ({"type": "string", "pattern": "^[a-c]{2}-[0-9]$"}, ["ab-1"]),
    ({"type": "integer", "minimum": -5, "maximum": 300}, [-5, 0, 7.0, 1e2]),
    ({"type": "number", "minimum": 0, "maximum": 1}, [0, 1e-7, 0.5, 1.0]),
    ({"type": ["boolean", "null"]}, [True, None]),
    ({"enum": ["red", 1.5, 2, {"z": 1, "a": [2]}]}, ["red", 1.5, 2.0, {"a": [2], "z": 1}]),
]


def random_schema(rng):
    """Returns a schema, and a function that samples a value with its keys in a random order."""
    definitions = {}

    def leaf():
        schema, values = rng.choice(LEAVES)
        return schema, lambda: rng.choice(values)

    def record(depth, names):
        fields = {name: node(depth - 1) for name in names}
        required = [name for name in names if rng.random() < 0.6]
        properties = {name: schema for name, (schema, _) in fields.items()}

        def sample():
            present = [name for name in names if name in required or rng.random() < 0.6]
            return {name: fields[name][1]() for name in rng.sample(present, len(present))}

        return {"type": "object", "properties": properties, "required": required}, sample

    def node(depth):
        kind = rng.choice(["object", "array", "anyOf", "$ref", "leaf"]) if depth else "leaf"
        if kind == "object":
            schema, sample = record(depth, rng.sample(NAMES, rng.randint(1, 4)))
            return schema | {"additionalProperties": False}, sample
        if kind == "leaf":
            return leaf()
        schema, sample = node(depth - 1)
        if kind == "array":
            array = {"type": "array", "items": schema, "maxItems": 2}
            return array, lambda: [sample() for _ in range(rng.randint(0, 2))]
        if kind == "anyOf":
            other, sample_other = node(depth - 1)
            return {"anyOf": [schema, other]}, lambda: rng.choice([sample, sample_other])()
        definitions[name := f"part{len(definitions)}"] = schema
        return {"$ref": f"#/$defs/{name}"}, sample

    schema, sample = record(3, rng.sample(NAMES, 3))
    return schema | {"additionalProperties": False, "$defs": definitions}, sample
