"""The vLLM plug-in. vLLM calls `register` in each of its processes, by an entry point."""

import functools
import logging
import os

TESTED_VERSIONS = ("0.35", "0.36")
OFF_SWITCH = "FERROMAMBA_DISABLE"

# Under vLLM's own logger, so that its level and format apply.
logger = logging.getLogger("vllm.ferromamba")


def _is_switched_off() -> bool:
    return os.environ.get(OFF_SWITCH, "0").lower() not in ("", "0", "false", "no", "off")


def why_off(version: str) -> str | None:
    if _is_switched_off():
        return f"{OFF_SWITCH} is set"
    if ".".join(version.split(".")[:2]) not in TESTED_VERSIONS:
        return f"it knows vLLM {' and '.join(TESTED_VERSIONS)}, not {version}"
    return None


@functools.cache
def register() -> None:
    """Offers our layers to vLLM. It needs no driver, and leaves CUDA uninitialised."""
    from vllm import __version__ as version

    if why := why_off(version):
        level = logging.INFO if _is_switched_off() else logging.WARNING
        logger.log(level, "ferromamba replaces nothing, since %s.", why)
    else:
        from . import delta, linear, mamba2

        mamba2.register()
        delta.register()
        linear.register()
