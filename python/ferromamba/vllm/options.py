"""The plug-in's options: `--additional-config '{"ferromamba": {"state": "int8"}}'`."""

from vllm.config import VllmConfig

from .._runtime import require

_STATES = ("ring", "stock", "int8")


def state_format(config: VllmConfig) -> str:
    options = config.additional_config.get("ferromamba", {})
    is_known = isinstance(options, dict) and options.keys() <= {"state"}
    require(is_known, "ferromamba", 'be an object with no key but "state"', options)
    state: str = options.get("state", _STATES[0])
    require(state in _STATES, "ferromamba.state", f"be one of {_STATES}", repr(state))
    return state
