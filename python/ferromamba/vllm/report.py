"""The log: what the layers chose, which is also in the compile cache's key, and kernels' faults."""

import functools

from vllm.config import VllmConfig

from .. import __version__, _native
from . import logger

_KEY = "ferromamba_choices"
_unsaid: dict[str, None] = {}


def can_note(config: VllmConfig) -> bool:
    if not isinstance(config.additional_config, dict):
        _warn_of_config()
    return isinstance(config.additional_config, dict)


@functools.cache
def _warn_of_config() -> None:
    logger.warning("ferromamba replaces nothing, since additional_config is not a dict.")


def note(config: VllmConfig, *choices: str) -> None:
    """vLLM would otherwise reuse a graph that it compiled without us, or with other choices."""
    noted = config.additional_config.setdefault(_KEY, [__version__])
    noted += (choice for choice in choices if choice not in noted)
    _unsaid.update(dict.fromkeys(choices))


def say() -> None:
    """Logs the choices. Layers call it once the whole model is built."""
    if _unsaid:
        logger.info("ferromamba %s: %s.", __version__, "; ".join(_unsaid))
        _unsaid.clear()


def say_faults() -> None:
    """vLLM never asks what finished kernels found. This waits only if they found something."""
    try:
        _native.check_rows()
    except _native.SkippedRowError as error:
        logger.error("ferromamba: %s", error)
