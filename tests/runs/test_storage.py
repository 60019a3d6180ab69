"""The permissions of the files that a run writes."""

import os
import stat

import pytest


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o027, 0o640), (0o077, 0o600)])
@pytest.mark.sampled(2)
def test_the_umask_decides_who_reads_an_export(train, umask, mode):
    before = os.umask(umask)
    try:
        run = train()
    finally:
        os.umask(before)
    files = [file for file in run.path.rglob("*") if file.is_file()]
    assert sum(file.suffix == ".safetensors" for file in files) == 3
    assert {stat.S_IMODE(file.stat().st_mode) for file in files} == {mode}
