"""The tests use the GPU if there is one, and the emulator if not."""

import delta_calls  # noqa: F401
import pytest
import torch

import ferromamba

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    ferromamba.emulate()


def pytest_report_header():
    place = torch.cuda.get_device_name() if HAS_GPU else "the emulator"
    return f"{ferromamba.__path__[0]} on {place}, with PyTorch {torch.__version__}"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def device():
    torch.manual_seed(0)
    yield "cuda" if HAS_GPU else "cpu"
    ferromamba.synchronize()
