"""The entry point, when it must leave vLLM alone."""

import logging
from importlib.metadata import entry_points
from unittest import mock

import pytest
import vllm

from ferromamba import vllm as plug_in


@pytest.fixture
def registers():
    """Calls the entry point as if for the first time, and gives whether it offered the layers."""
    (entry,) = entry_points(group="vllm.general_plugins", name="ferromamba")
    with (
        mock.patch("ferromamba.vllm.mamba2.register") as mamba2,
        mock.patch("ferromamba.vllm.delta.register") as delta,
        mock.patch("ferromamba.vllm.linear.register") as linear,
    ):
        yield lambda: entry.load().__wrapped__() or mamba2.called or delta.called or linear.called


def test_by_default_it_offers_the_layers(registers, log):
    assert registers()
    assert not log()


@pytest.mark.parametrize(("value", "is_off"), [("1", True), ("true", True), ("0", False)])
def test_one_variable_turns_it_off(value, is_off, registers, monkeypatch, log):
    monkeypatch.setenv("FERROMAMBA_DISABLE", value)
    assert registers() != is_off
    assert log() == ["ferromamba replaces nothing, since FERROMAMBA_DISABLE is set."] * is_off


@pytest.mark.parametrize("version", ["0.34.1", "0.37.0", "0.350.0", "dev"])
def test_an_untested_version_gets_a_warning(version, registers, monkeypatch, log, caplog):
    monkeypatch.setattr(vllm, "__version__", version)
    assert not registers()
    assert log()[0].endswith(f"it knows vLLM 0.35 and 0.36, not {version}.")
    assert caplog.records[-1].levelno == logging.WARNING


def test_it_can_be_called_twice():
    from vllm.model_executor.custom_op import op_registry_oot

    plug_in.register()
    plug_in.register()
    assert op_registry_oot["MambaMixer2"].__module__ == "ferromamba.vllm.mamba2"
