"""Tracks which tensors are on a simulated card, although all of them are in the host's memory.

A tensor is on a card if its storage is marked with that card, so that views and `.data` follow.
As on CUDA, an operation on tensors of different devices raises, and after
`torch.cuda.set_sync_debug_mode("warn")` each sync warns. A sync is a wait of the host for the card.
"""

import functools
import sys
import warnings
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

HOST = torch.device("cpu")
_MOVES = {"to", "cuda", "cpu", "type_as"}
_FROM_DATA = {"tensor", "as_tensor", "asarray", "new_tensor"}
# These read only the shape or the type of their other tensors, or are meant to cross devices.
_MAY_MIX = {"view_as", "expand_as", "reshape_as", "is_set_to", "_has_compatible_shallow_copy_type"}
_MAY_MIX |= {"__set__", "set_", "backward"}
# These return values to the host, or a tensor whose shape depends on the values.
_SYNCS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "__contains__"}
_SYNCS |= {"equal", "allclose", "is_nonzero", "__repr__", "__format__", "bincount"}
_SYNCS |= {"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive"}
_WITHOUT_TENSOR_RESULT = {"size", "dim", "numel", "stride", "is_contiguous", "is_floating_point"}
_WITHOUT_TENSOR_RESULT |= {"__len__", "__hash__", "element_size", "data_ptr", "untyped_storage"}


def on_cpu(place):
    """Returns the device argument that really holds a tensor which is meant for `place`."""
    return "cpu" if _names_a_card(place) else place


def _names_a_card(place):
    is_device = isinstance(place, str | torch.device)
    return type(place) is int or (is_device and str(place).startswith("cuda"))


def _tensors_in(values):
    """Returns the tensors that have memory among some values, and in their lists and tuples."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            if value.is_cpu and value.layout is torch.strided:
                found.append(value)
        elif isinstance(value, list | tuple):
            found += _tensors_in(value)
    return found


def _storage_of(tensor):
    """Returns the storage with a tensor's values, which for a sharded one are this rank's part."""
    while torch._C._functorch.is_batchedtensor(tensor):  # Some masks are built under vmap.
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return getattr(tensor, "_local_tensor", tensor).untyped_storage()


def _card_of(tensor):
    """Returns the card that a tensor is on, or None."""
    try:
        return _storage_of(tensor).__dict__.get("card")
    except (NotImplementedError, RuntimeError):  # Sparse and functorch's tensors have no storage.
        return None


def _put_on(card, result):
    if card:
        for tensor in _tensors_in([result]):
            _storage_of(tensor).card = card
    return result


class Placement(TorchFunctionMode):
    """Sees every call of a torch function, runs it on the CPU, and keeps track of the devices.

    `kernel_for` returns the function that stands in for CUDA's version of a torch function.
    """

    def __init__(self, count, kernel_for):
        super().__init__()
        self.count = count
        self.current = 0
        self.is_aside = False
        """Whether a compiled part is running, which sees plain CPU tensors."""
        self._kernel_for = kernel_for
        self._sync_debug_mode = "default"
        self._in_backward = False

    def card(self, place):
        """Returns the card that a device argument names, or None if it names another device."""
        if not _names_a_card(place):
            return None
        index = place if type(place) is int else torch.device(place).index
        if index is not None and index >= self.count:
            raise RuntimeError("CUDA error: invalid device ordinal")
        return torch.device("cuda", self.current if index is None else index)

    def set_device(self, place):
        self.current = self.card(place).index

    def set_sync_debug_mode(self, mode):
        self._sync_debug_mode = mode

    def sync(self, *unused):
        """Reports a wait for the card, as coming from the first caller outside torch."""
        message = "called a synchronizing CUDA operation"
        if self._sync_debug_mode == "error":
            raise RuntimeError(message)
        if self._sync_debug_mode == "warn":
            frame, level = sys._getframe(), 1
            while frame.f_globals["__name__"].partition(".")[0] in (__name__, "torch"):
                frame, level = frame.f_back, level + 1
            warnings.warn(message, stacklevel=level)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name in _WITHOUT_TENSOR_RESULT:
            return function(*args, **kwargs)
        if name == "pin_memory":
            return args[0]
        if "pin_memory" in kwargs:
            kwargs = kwargs | {"pin_memory": False}
        # Triton's interpreter, which runs Unsloth's kernels, needs to see where tensors really are.
        if "unsloth" in sys.modules:
            return self._untracked(function, name, args, kwargs)
        if name == "__get__":
            return self._attribute(function, args[0])
        if name == "device" and args and type(args[0]) is int:
            return torch.device("cuda", args[0])
        if name == "_parse_to":
            return function(*(self.card(each) or each for each in args), **kwargs)
        if name in _MOVES:
            return self._move(function, name, args, kwargs)
        if name in _FROM_DATA or kwargs.get("device") is not None:
            return self._create(function, name, args, kwargs)
        if name in ("__getitem__", "__setitem__"):
            return self._index(function, *args)
        if name == "copy_":
            self._copy(_card_of(args[1]), _card_of(args[0]), _is_non_blocking(args, kwargs))
        if name == "copy_" or name in _MAY_MIX:
            return function(*args, **kwargs)
        card = self._common_card(name, _tensors_in([*args, *kwargs.values()]))
        if not card:
            return function(*args, **kwargs)
        if name in ("numpy", "__array__"):
            raise TypeError(f"can't convert {card} device type tensor to numpy.")
        if _waits(name, args, kwargs):
            self.sync()
        return _put_on(card, self._kernel_for(function)(*args, **kwargs))

    def _untracked(self, function, name, args, kwargs):
        if name == "cuda":
            return args[0]
        if name in ("to", "_parse_to"):
            args = tuple(map(on_cpu, args))
        if "device" in kwargs:
            kwargs = kwargs | {"device": on_cpu(kwargs["device"])}
        return self._kernel_for(function)(*args, **kwargs)

    def _attribute(self, getter, tensor):
        name, value = getattr(getter.__self__, "__name__", ""), getter(tensor)
        if name not in ("device", "is_cpu", "is_cuda", "grad") or not (card := _card_of(tensor)):
            return value
        if name == "grad":  # Autograd makes gradients out of this mode's sight.
            return _put_on(card, value)
        return {"device": card, "is_cpu": False, "is_cuda": True}[name]

    def _common_card(self, name, tensors):
        """Returns the card of an operation's tensors. Of the host's, only scalars may take part."""
        cards = list(map(_card_of, tensors))
        card = next(filter(None, cards), None)
        if card:
            for tensor, other in zip(tensors, cards, strict=True):
                if other != card and (other or tensor.ndim):
                    self._refuse(name, card, other)
        return card

    def _refuse(self, name, card, other):
        if not self._in_backward:  # There, a gradient that autograd hands to Python has no mark.
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found at least two devices, "
                f"{card} and {other or HOST}, in {name}"
            )

    def _copy(self, origin, destination, non_blocking=False):
        if bool(origin) != bool(destination) and not non_blocking:
            self.sync()

    def _move(self, function, name, args, kwargs):
        tensor, origin = args[0], _card_of(args[0])
        place = kwargs.get("device", args[1] if len(args) > 1 else None)
        if name in ("cpu", "cuda"):
            place, result = name if place is None else place, tensor
        else:
            options = kwargs | {"device": on_cpu(place)} if "device" in kwargs else kwargs
            result = function(*map(on_cpu, args), **options)
        if isinstance(place, Tensor):
            destination = _card_of(place)
        else:
            is_device = isinstance(place, str | int | torch.device)
            destination = self.card(place) if is_device else origin
        if result.is_meta or destination == origin:
            return _put_on(origin, result)
        if self._in_backward and tensor.is_floating_point() and not origin:
            return _put_on(destination, result.clone())  # This may be a gradient without a mark.
        self._copy(origin, destination, _is_non_blocking(args, kwargs))
        return _put_on(destination, result.clone() if result is tensor else result)

    def _create(self, function, name, args, kwargs):
        place = kwargs.get("device")
        sources = _tensors_in(args)
        origin = _card_of(sources[0]) if sources else None
        destination = origin if place is None else self.card(place)
        if place is not None:
            kwargs = kwargs | {"device": on_cpu(place)}
        result = function(*args, **kwargs)
        if name in _FROM_DATA and not result.is_meta:
            data = args[-1] if args else kwargs["data"]
            origin = _card_of(data) if isinstance(data, Tensor) else None
            if isinstance(data, list | tuple) and any(map(_card_of, _tensors_in(data))):
                self.sync()
            if origin != destination:
                self._copy(origin, destination)
                result = result.clone() if result is data else result
        return _put_on(destination, result)

    def _index(self, function, tensor, index, *value):
        """A card's tensor takes an index from the host at the cost of a sync. The reverse fails."""
        card, parts = _card_of(tensor), index if isinstance(index, tuple) else (index,)
        indices = [
            part for part in parts if isinstance(part, Tensor | list) or hasattr(part, "ndim")
        ]
        is_advanced = False
        for part in indices:
            is_tensor = isinstance(part, Tensor)
            place = _card_of(part) if is_tensor else None
            is_number = getattr(part, "ndim", 1) == 0
            is_advanced |= not is_number
            if place and place != card and not is_number:
                self._refuse("an index", place, card)
            is_read = place and (is_number or part.dtype == torch.bool)
            is_sent = card and not place and not is_number
            # Assigning a number under one mask is a `masked_fill_`.
            is_fill = len(indices) == 1 and value and not isinstance(value[0], Tensor)
            if is_sent or (is_read and not (is_fill and not is_number)):
                self.sync()
        for source in _tensors_in(value):
            if is_advanced and source.ndim and _card_of(source) != card:
                self._refuse("an assignment", card or HOST, _card_of(source))
            elif source.ndim or _card_of(source):
                self._copy(_card_of(source), card)
        return _put_on(card, function(tensor, index, *value))

    def watching_backward(self, run_backward):
        """Wraps autograd's engine, so that hooks and recomputed layers run under this mode too.

        Torch leaves a mode while the mode handles a call, and `backward` is one such call.
        """

        def run(*args, **kwargs):
            before, self._in_backward = self._in_backward, True
            try:
                with self:
                    return run_backward(*args, **kwargs)
            finally:
                self._in_backward = before

        return run

    def stepping_aside(self, compiled):
        """Wraps a compiled function, so that the compiler sees plain CPU tensors.

        Only the function's arguments are checked, and its results are put on their card.
        """

        @functools.wraps(compiled)
        def run(*args, **kwargs):
            with self._aside():
                card = self._common_card("a compiled part", _tensors_in([*args, *kwargs.values()]))
                return _put_on(card, compiled(*args, **kwargs))

        return run

    @contextmanager
    def _aside(self):
        before, self.is_aside = self.is_aside, True
        modes = [torch.overrides._pop_mode() for _ in range(torch._C._len_torch_function_stack())]
        try:
            yield
        finally:
            self.is_aside = before
            for mode in reversed(modes):
                torch.overrides._push_mode(mode)


def _is_non_blocking(args, kwargs):
    return kwargs.get("non_blocking", next((each for each in args if type(each) is bool), False))


def _waits(name, args, kwargs):
    if name == "where":
        return len(args) + len(kwargs) == 1
    if name == "repeat_interleave":
        repeats = kwargs.get("repeats", args[min(1, len(args) - 1)])
        return isinstance(repeats, Tensor) and kwargs.get("output_size") is None
    return name in _SYNCS


def grouping_by_card(group):
    """Wraps torch's grouping of tensors by device and type, which optimizers and clipping use."""

    def grouped(*args, **kwargs):
        groups = group(*args, **kwargs).items()
        return {(lists[0][0].device, dtype): (lists, rest) for (_, dtype), (lists, rest) in groups}

    return grouped
