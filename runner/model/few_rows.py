"""Linear layers on the few rows of one decoding step, in float32 on a CPU."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

# For so many rows, MKL takes W x' up to twice as fast as x W', and never much slower.
FEW_ROWS = range(8, 49)


def by_columns(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """What `linear` gives, with a column for each row of `x`."""
    columns = x.reshape(-1, x.shape[-1]).T
    return weight @ columns if bias is None else torch.addmm(bias[:, None], weight, columns)


def weight_first(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return by_columns(x, weight, bias).T.contiguous().view(*x.shape[:-1], -1)


class WeightsFirst(TorchFunctionMode):
    """For the head alone: around a whole model, it costs more than it gains."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return (weight_first if function is linear else function)(*args, **kwargs or {})
