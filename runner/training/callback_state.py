"""Converts a callback's attributes to and from a form that loads without unpickling anything."""

from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any, cast

import numpy as np
import torch
from transformers import TrainerCallback
from transformers.trainer_callback import ExportableState

_SCALARS = (type(None), bool, int, float, str, bytes)
_CLASSES: dict[str, Any] = {
    kind.__name__: kind
    for kind in (int, float, list, tuple, set, dict, deque, defaultdict, Counter, OrderedDict)
}


def encode(value: Any) -> Any:
    """Returns the value as scalars, tensors, lists and tuples. Raises TypeError for other types."""
    if isinstance(value, np.generic):
        value = value.item()
    if type(value) in _SCALARS:
        return value
    if type(value) is torch.Tensor:
        return "tensor", value.detach(), value.device.type != "cpu"
    if type(value) is np.ndarray:
        return "array", torch.from_numpy(value.copy()), None
    factory = getattr(value, "default_factory", None)
    if type(value) not in _CLASSES.values() or (factory and factory not in _CLASSES.values()):
        raise TypeError
    items = value.items() if isinstance(value, dict) else value
    # The container's other argument is a defaultdict's factory or a deque's maximum length.
    argument = factory.__name__ if factory else getattr(value, "maxlen", None)
    return type(value).__name__, list(map(encode, items)), argument


def decode(encoded: Any, device: torch.device) -> Any:
    """Reverses `encode`. A tensor that was on an accelerator is put on `device`."""
    if type(encoded) in _SCALARS:
        return encoded
    kind, content, argument = encoded
    if kind == "array":
        return content.numpy().copy()
    if kind == "tensor":
        return content.to(device if argument else "cpu", copy=True)
    items = [decode(item, device) for item in content]
    if kind == "defaultdict":
        return defaultdict(_CLASSES.get(argument), items)
    if kind == "deque":
        return deque(items, argument)
    if kind == "Counter":
        return Counter(dict(items))
    return _CLASSES[kind](items)


def attributes_of(callback: TrainerCallback) -> dict[str, Any]:
    """Returns the attributes to save: those that an `ExportableState` names, or else all."""
    if isinstance(callback, ExportableState):
        return callback.state()["attributes"]
    state = object.__getstate__(callback) or {}
    if isinstance(state, tuple):  # A class with slots gives its dict and its slots separately.
        return (state[0] or {}) | state[1]
    return cast(dict[str, Any], state)
