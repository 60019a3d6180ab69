"""Infers a JSON Schema from answers, for `data.schema=auto`.

The genson library does not serve here, because it neither orders the properties by the data nor
notices an object whose keys are data.
"""

from collections import Counter
from decimal import Decimal
from typing import Any

import numpy as np

_TYPES = {dict: "object", list: "array", str: "string", int: "integer", float: "number",
          Decimal: "number", bool: "boolean", type(None): "null"}  # fmt: skip
_MOST_PROPERTIES = 500
# The keys of an object count as data if at least this many of them were each seen only once, and
# those make up this share of the objects. The share estimates how often a new answer has a new key.
_FEWEST_RARE_KEYS = 5
_SHARE_WITH_RARE_KEYS = 0.05


class Shape:
    """Sums up the values that were seen at one place in the answers."""

    def __init__(self) -> None:
        self.types = Counter[str]()
        """The number of values of each JSON type."""
        self._items: Shape | None = None
        self._properties: dict[str, Shape] = {}
        self._key_orders = Counter[tuple[str, ...]]()
        self._under_any_key: Shape | None = None
        """The shape of all of the objects' values, once their keys are known to be data."""

    def add(self, value: Any) -> None:
        self.types[_TYPES[type(value)]] += 1
        if isinstance(value, list):
            for item in value:
                self._of_items().add(item)
        elif isinstance(value, dict):
            if not self._under_any_key:
                self._key_orders[tuple(value)] += 1
            for name, item in value.items():
                self._of_key(name).add(item)

    def _of_items(self) -> "Shape":
        self._items = self._items or Shape()
        return self._items

    def _of_key(self, name: str) -> "Shape":
        if not self._under_any_key and name not in self._properties:
            if len(self._properties) < _MOST_PROPERTIES:
                self._properties[name] = Shape()
            else:
                self._forget_keys()
        return self._under_any_key or self._properties[name]

    def _forget_keys(self) -> "Shape":
        """Merges the shapes of all properties into one, and returns it."""
        self._under_any_key = self._under_any_key or Shape()
        for shape in self._properties.values():
            self._under_any_key._merge(shape)
        self._properties.clear()
        self._key_orders.clear()
        return self._under_any_key

    def _merge(self, other: "Shape") -> None:
        self.types.update(other.types)
        if other._items:
            self._of_items()._merge(other._items)
        if other._under_any_key:
            self._forget_keys()._merge(other._under_any_key)
        if not self._under_any_key:
            self._key_orders.update(other._key_orders)
        for name, shape in other._properties.items():
            self._of_key(name)._merge(shape)

    def _has_keys_that_are_data(self) -> bool:
        objects = self.types["object"]
        filled = objects - self._key_orders[()]
        rare = sum(shape.types.total() == 1 for shape in self._properties.values())
        return filled > 1 and rare >= max(_FEWEST_RARE_KEYS, _SHARE_WITH_RARE_KEYS * objects)

    def schema(self) -> dict[str, Any]:
        """Returns a schema that allows all values that were added, and others of their kind."""
        types = [name for name in dict.fromkeys(_TYPES.values()) if self.types[name]]
        if "integer" in types and "number" in types:
            types.remove("integer")
        schema: dict[str, Any] = {"type": types if len(types) > 1 else types[0]}
        if self._under_any_key or self._has_keys_that_are_data():
            schema["additionalProperties"] = self._forget_keys().schema()
        elif objects := self.types["object"]:
            shapes = {name: self._properties[name] for name in _usual_order(self._key_orders)}
            schema["properties"] = {name: shape.schema() for name, shape in shapes.items()}
            if required := [name for name in shapes if shapes[name].types.total() == objects]:
                schema["required"] = required
            schema["additionalProperties"] = False
        if self._items:
            schema["items"] = self._items.schema()
        return schema


def _usual_order(key_orders: Counter[tuple[str, ...]]) -> list[str]:
    """Returns one order of all keys, which does not depend on the order of the rows.

    If some order agrees with every object, so does the result. Otherwise the next key is always the
    one that the fewest objects, on balance, have after another of the keys that are left.
    """
    names = sorted({name for order in key_orders for name in order})
    index_of = {name: index for index, name in enumerate(names)}
    # This counts how often the row's key comes before the column's key.
    precedes = np.zeros((len(names), len(names)), int)
    for order, times in key_orders.items():
        indices = [index_of[name] for name in order]
        precedes[np.ix_(indices, indices)] += times * ~np.tri(len(order), dtype=bool)
    margins = np.maximum(precedes - precedes.T, 0)
    objections = margins.sum(0).astype(float)
    ordered = []
    for _ in names:
        best = int(objections.argmin())
        ordered.append(names[best])
        objections -= margins[best]
        objections[best] = np.inf
    return ordered
