"""Memory handling on a Mac's GPU."""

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
