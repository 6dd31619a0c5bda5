"""The package as a new process finds it."""

import re
import subprocess
import sys
from pathlib import Path

import ferromamba as fm


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True)


def test_the_extension_links_to_neither_pytorch_nor_the_driver():
    libraries = subprocess.check_output(["ldd", fm._native.__file__], text=True)
    assert "libc." in libraries
    assert not any(name in libraries for name in ("torch", "c10", "cuda", "python"))


def test_cpu_tensors_are_refused_until_the_emulator_is_asked_for():
    code = "import ferromamba, torch; ferromamba.scaled_fp8_quant(torch.ones(1, 8))"
    message = "ValueError: `input` must be on a CUDA device, or on the CPU after"
    assert message in python("-c", code).stderr


def test_the_module_checks_three_ops(device):
    result = python("-m", "ferromamba")
    assert result.returncode == 0, result.stderr
    assert result.stdout.count(" right, ") == 3
    assert ("emulator" in result.stdout) == (device == "cpu")
    assert "plug-in" in result.stdout


def test_the_module_finds_tuned_kernels_on_an_older_card():
    lines = python("-m", "ferromamba", "--sm", "80").stdout.splitlines()
    assert [" right, " in line and line.endswith("tuned") for line in lines[1:4]] == [True] * 3


def test_the_manuals_example_runs_and_it_names_every_function():
    manual = (Path(__file__).parents[3] / "docs/python.md").read_text()
    (example,) = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    result = python("-c", example)
    assert result.returncode == 0, result.stderr
    assert {name for name in fm.__all__ if f"`{name}" not in manual} == {"__version__"}
