"""The simulated card refuses what CUDA refuses, and waits where CUDA waits.

On a real GPU, the same tests check these expectations against CUDA itself.
"""

import copy

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

from support.syncs import recorded_syncs

pytestmark = pytest.mark.gpu

FAULTS = {
    "a sum": lambda card, host: card + host,
    "a sum with a view": lambda card, host: card.view(2, 2).T[0] + host[:2],
    "a list": lambda card, host: torch.cat([card, host]),
    "a keyword": lambda card, host: torch.add(card, other=host),
    "a forgotten device": lambda card, host: card * torch.arange(4),
    "an array": lambda card, host: card * torch.from_numpy(np.ones(4)),
    "a layer left behind": lambda card, host: torch.nn.Linear(4, 1)(card),
    "an input left behind": lambda card, host: torch.nn.Linear(4, 1).cuda()(host),
    "an index from the card": lambda card, host: host[card.long()],
    "an assignment": lambda card, host: card.__setitem__(card.long(), host),
    "numpy": lambda card, host: card.numpy(),
    "a copy that came back": lambda card, host: card.cpu() + card,
    "a missing card": lambda card, host: host.to(f"cuda:{torch.cuda.device_count()}"),
}
SYNCS = {
    "item": lambda card, host: card[0].item(),
    "tolist": lambda card, host: card.tolist(),
    "cpu": lambda card, host: card.cpu(),
    "bool": lambda card, host: bool(card.any()),
    "float": lambda card, host: float(card.sum()),
    "nonzero": lambda card, host: card.nonzero(),
    "where": lambda card, host: torch.where(card > 1),
    "a mask": lambda card, host: card[card > 1],
    "a list as index": lambda card, host: card[[0, 2]],
    "a blocking copy": lambda card, host: host.to("cuda"),
    "a copy in place": lambda card, host: card.copy_(host),
    "a new tensor": lambda card, host: torch.tensor([1, 2], device="cuda"),
    "new_tensor": lambda card, host: card.new_tensor([1, 2]),
}
HARMLESS = {
    "a scalar from the host": lambda card, host: card * host[1],
    "a copy that does not block": lambda card, host: host.pin_memory().to(0, non_blocking=True),
    "an index on the card": lambda card, host: card[card.long()],
    "a cast": lambda card, host: card.to(torch.float16),
    "a factory": lambda card, host: torch.zeros(3, device=card.device),
    "a deep copy": lambda card, host: copy.deepcopy(card),
}


@pytest.fixture
def tensors():
    host = torch.arange(4.0)
    return host.cuda(), host


@pytest.mark.parametrize("name", FAULTS)
def test_a_tensor_on_the_wrong_device_is_refused(name, tensors):
    with pytest.raises((RuntimeError, TypeError), match="device"):
        FAULTS[name](*tensors)


@pytest.mark.parametrize("name", SYNCS)
def test_a_wait_for_the_card_is_counted(name, tensors):
    with recorded_syncs() as syncs:
        SYNCS[name](*tensors)
    assert [place.startswith(__file__) for place in syncs] == [True]


@pytest.mark.parametrize("name", HARMLESS)
def test_other_work_stays_on_the_card_without_a_wait(name, tensors):
    with recorded_syncs() as syncs:
        result = HARMLESS[name](*tensors)
    assert (syncs, result.device.type, tensors[1].device.type) == ([], "cuda", "cpu")


def test_a_recomputed_layer_and_its_gradient_are_on_the_card(tensors):
    weight, devices = tensors[0].requires_grad_(), []

    def layer(values):
        devices.append(values.device.type)
        return (values * torch.ones(4, device=values.device)).square()

    checkpoint(layer, weight, use_reentrant=False).sum().backward()
    assert (devices, weight.grad.device.type) == (["cuda", "cuda"], "cuda")


def test_a_compiled_part_is_one_graph_and_its_result_is_on_the_card(tensors, monkeypatch):
    monkeypatch.delenv("TORCHDYNAMO_DISABLE", raising=False)
    graphs, layer = [], torch.nn.Linear(4, 4).cuda()
    expected = layer(tensors[0])
    compiled = torch.compile(
        lambda values: layer(values) + torch.zeros(4, device=values.device),
        backend=lambda graph, inputs: graphs.append(graph) or graph,
        fullgraph=True,
    )
    result = compiled(tensors[0])
    result.sum().backward()
    assert (len(graphs), torch.equal(result, expected), layer.weight.grad.is_cuda) == (
        1,
        True,
        True,
    )
