"""Makes a folder with all that the GPU tests and the benchmark need on a machine with no network.

That machine has Python 3.12, torch 2.11 for CUDA 13.0, triton, transformers, pandas, pyarrow,
scipy and pytest.
"""

import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).parents[1]
LIMIT = 60_000_000
SOURCES = ["runner", "hydra_plugins", "conf", "recipes", "tests", "benchmarks", "pyproject.toml"]
# In the versions of this environment, which are known to work together.
INSTALLED = """accelerate annotated-types attrs backports.zstd bitsandbytes charset-normalizer
    datasets dill execnet fsspec hydra-core hypothesis jsonschema jsonschema-rs
    jsonschema-specifications llguidance multiprocess omegaconf peft prodigyopt psutil pydantic
    pydantic-core pytest-xdist referencing requests rpds-py sortedcontainers trl typing-extensions
    typing-inspection urllib3 xxhash""".split()  # noqa: SIM905
FOR_UNSLOTH = """unsloth unsloth-zoo cut-cross-entropy docstring-parser einops hf-transfer msgspec
    protobuf sentencepiece typeguard tyro""".split()  # noqa: SIM905
WITHOUT_WHEEL = "antlr4-python3-runtime"
PLATFORMS = ["manylinux2014", *(f"manylinux_2_{glibc}" for glibc in (17, 24, 27, 28, 31))]


def pip(*arguments: object) -> None:
    command = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check", *arguments]
    subprocess.run([*map(str, command), "--no-deps"], check=True)


def pinned(name: str) -> str:
    return f"{name}=={metadata.version(name)}"


def fetch_wheels(folder: Path) -> None:
    target = ["--only-binary=:all:", "--python-version=3.12", "--implementation=cp"]
    target += [f"--platform={platform}_x86_64" for platform in PLATFORMS]
    wanted = [*map(pinned, INSTALLED), *FOR_UNSLOTH, "-c", ROOT / "constraints.txt"]
    pip("download", *target, "-d", folder, *wanted)
    pip("wheel", "-w", folder, pinned(WITHOUT_WHEEL))


def is_needed(member: str) -> bool:
    """bitsandbytes has a library for each kind of GPU and each CUDA, and Unsloth a web app."""
    other_gpu = re.search(r"libbitsandbytes_(?!cpu|cuda130)", member)
    return not other_gpu and not member.startswith("studio/")


def copy_needed(wheel: Path, folder: Path) -> None:
    with (
        zipfile.ZipFile(wheel) as whole,
        zipfile.ZipFile(folder / wheel.name, "w", zipfile.ZIP_DEFLATED) as cut,
    ):
        for member in filter(is_needed, whole.namelist()):
            cut.writestr(member, whole.read(member))


def main(bundle: Path) -> None:
    if (bundle / "run.py").exists():
        shutil.rmtree(bundle)
    (bundle / "wheels").mkdir(parents=True)
    shutil.copy(ROOT / "tools/run_gpu_bundle.py", bundle / "run.py")
    for name in SOURCES:
        if (ROOT / name).is_dir():
            shutil.copytree(
                ROOT / name, bundle / name, ignore=shutil.ignore_patterns("__pycache__")
            )
        else:
            shutil.copy(ROOT / name, bundle)
    with tempfile.TemporaryDirectory() as downloads:
        fetch_wheels(Path(downloads))
        for wheel in Path(downloads).iterdir():
            copy_needed(wheel, bundle / "wheels")
    size = sum(file.stat().st_size for file in bundle.rglob("*") if file.is_file())
    if size > LIMIT:
        sys.exit(f"{bundle} has {size / 1e6:.1f} MB, and the limit is {LIMIT / 1e6:.0f}.")
    print(f"{bundle} has {size / 1e6:.1f} MB. On the GPU machine: python3 {bundle.name}/run.py")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
