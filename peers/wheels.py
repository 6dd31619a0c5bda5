"""Downloads the peers' wheels, for the GPU machine's Python rather than this one's."""

import os
import subprocess
import sys
from pathlib import Path
from zipfile import ZipFile

PLATFORMS = ("manylinux_2_28_x86_64", "manylinux_2_24_x86_64", "manylinux2014_x86_64")


def fetch(cache: Path, name: str, version: str) -> ZipFile:
    """Opens a wheel, downloading it if it is not cached. PEER_PYTHON names the Python version."""
    folder = cache / os.environ.get("PEER_PYTHON", "3.12")
    pattern = f"{name.replace('-', '_')}-{version}-*.whl"
    if not any(folder.glob(pattern)):
        command = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:"]
        command += ["--python-version", folder.name, "--implementation", "cp"]
        command += [f"--platform={platform}" for platform in PLATFORMS]
        subprocess.run([*command, "--dest", folder, f"{name}=={version}"], check=True)
    return ZipFile(next(folder.glob(pattern)))
