"""What the stage scripts need: the peers' wheels, parts of them, and FlashInfer's build system.

Importing it reads the scripts' two arguments, DEST and WHEEL_CACHE.
"""

import os
import posixpath
import re
import shutil
import subprocess
import sys
from fnmatch import fnmatch
from pathlib import Path
from zipfile import ZipFile

PLATFORMS = ("manylinux_2_28_x86_64", "manylinux_2_24_x86_64", "manylinux2014_x86_64")
FLASHINFER_DATA = "flashinfer/data"

dest, cache = map(Path, sys.argv[1:])


def fetch(name: str, version: str) -> ZipFile:
    """Opens a wheel for the GPU machine's Python, whose version is PEER_PYTHON or 3.12."""
    folder = cache / os.environ.get("PEER_PYTHON", "3.12")
    pattern = f"{name.replace('-', '_')}-{version}-*.whl"
    if not any(folder.glob(pattern)):
        command = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:"]
        command += ["--python-version", folder.name, "--implementation", "cp"]
        command += [f"--platform={platform}" for platform in PLATFORMS]
        subprocess.run([*command, "--dest", folder, f"{name}=={version}"], check=True)
    return ZipFile(next(folder.glob(pattern)))


def extract(wheel: ZipFile, *patterns: str, into: Path = dest) -> list[str]:
    names = []
    for pattern in patterns:
        found = [n for n in wheel.namelist() if fnmatch(n, pattern) and not n.endswith("/")]
        if not found:
            sys.exit(f"{wheel.filename} holds no {pattern}")
        names += found
    wheel.extractall(into, names)
    return names


def extract_includes(wheel: ZipFile, sources: list[str], roots: list[str]) -> None:
    """Extract every header of the wheel that `sources` can reach."""
    known = set(wheel.namelist())
    seen, todo = set(sources), list(sources)
    while todo:
        name = todo.pop()
        text = wheel.read(name).decode(errors="replace")
        headers = re.findall(r'^\s*#\s*include\s*[<"]([^>"]+)', text, re.MULTILINE)
        headers += [f"cuda/std/{h}" for h in re.findall(r"CUDA_STD_HEADER\((\w+)\)", text)]
        for header in headers:
            for root in [posixpath.dirname(name), *roots]:
                path = posixpath.normpath(f"{root}/{header}")
                if path in known and path not in seen:
                    seen.add(path)
                    todo.append(path)
    wheel.extractall(dest, seen)


def stub(name: str, text: str = "") -> None:
    path = dest / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text.lstrip("\n"))


def stage_flashinfer(modules: list[str], sources: list[str], roots: list[str]) -> None:
    """Stages its JIT, these Python modules, and these sources with the headers that they reach."""
    wheel = fetch("flashinfer-python", "0.7.8")
    jit = ["_cuda_architecture", "core", "cpp_ext", "env", "spdlog_patch", "utils"]
    always = ["_build_meta", "version", "compilation_context", *(f"jit/{name}" for name in jit)]
    extract(wheel, *(f"flashinfer/{module}.py" for module in always + modules))
    # Reached through the toolkit's headers, which must not mix two CCCL versions.
    cccl = [f"cccl/libcudacxx/include/cuda/{name}" for name in ("atomic", "std/functional")]
    roots = ["include", "csrc", "cutlass/include", "cccl/libcudacxx/include", *roots]
    extract_includes(
        wheel,
        extract(wheel, *(f"{FLASHINFER_DATA}/{source}" for source in sources + cccl)),
        [f"{FLASHINFER_DATA}/{root}" for root in roots],
    )
    stub(
        "flashinfer/__init__.py",
        """
import sys
from pathlib import Path

# Appended, so that an installed apache-tvm-ffi wins over the staged one.
sys.path.append(str(Path(__file__).parent.parent / "site"))
""",
    )
    stage_tvm_ffi()


def stage_tvm_ffi() -> None:
    extract(
        fetch("apache-tvm-ffi", "0.1.16"),
        "tvm_ffi/*.py",
        "tvm_ffi/core*.so",
        "tvm_ffi/lib/*.so",
        "tvm_ffi/include/*",
        "*.dist-info/METADATA",
        "*.dist-info/RECORD",
        into=dest / "site",
    )


def copy_scripts(family: str) -> None:
    folder = Path(__file__).parent
    for script in (*folder.glob(f"{family}_*.py"), folder / "timing.py"):
        shutil.copy(script, dest)
