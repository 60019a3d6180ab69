"""The choice of a GPU and of its kernels, and memory handling on a Mac's GPU."""

import pytest
import torch

from runner.config.schema import Hardware
from runner.model import runtime


def test_a_mac_has_the_memory_that_its_gpu_may_use_and_drops_its_caches(monkeypatch):
    emptied, mac = [], Hardware(device="mps")
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 123)
    monkeypatch.setattr(torch.mps, "empty_cache", lambda: emptied.append(True))
    for hardware in (mac, Hardware(device="cpu")):
        runtime.drop_shape_caches(hardware)
    assert (runtime.device_memory(mac), emptied) == (123, [True])
    assert runtime.is_out_of_memory(RuntimeError("MPS backend out of memory (MPS allocated: 9 GB)"))


@pytest.mark.parametrize(("visible", "index"), [(4, 3), (1, 0)])
def test_a_rank_that_sees_only_its_own_gpu_takes_that_one(visible, index, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "3")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: visible)
    assert runtime.device_of(Hardware(device="cuda")) == torch.device("cuda", index)


@pytest.mark.gpu
def test_attention_on_a_gpu_builds_no_cudnn_plans():
    torch.backends.cuda.enable_cudnn_sdp(True)
    with runtime.configured(Hardware(device="cuda")):
        assert not torch.backends.cuda.cudnn_sdp_enabled()
