"""These tests run vLLM's real layers and engine on a CPU, so they need a process of their own."""

import host  # noqa: F401

# isort: split
import logging

import pytest
import vllm
from models import join_ranks, leave_ranks

import ferromamba


def pytest_report_header():
    return f"{ferromamba.__path__[0]} on the emulator, with vLLM {vllm.__version__}"


@pytest.fixture(autouse=True)
def one_rank(tmp_path_factory):
    join_ranks(0, 1, tmp_path_factory.mktemp("ranks"))
    yield
    leave_ranks()


@pytest.fixture(autouse=True)
def no_skipped_rows():
    yield
    ferromamba.synchronize()


@pytest.fixture
def log(caplog):
    """The plug-in's lines, from a level up."""
    from ferromamba.vllm import logger, report

    report.say()
    caplog.clear()
    caplog.set_level(logging.INFO, logger.name)
    return lambda level=logging.INFO: [
        r.getMessage() for r in caplog.records if r.name == logger.name and r.levelno >= level
    ]
