"""The `hybridops` logger, which tells each choice and each fallback once."""

import logging
import warnings

import torch

logger = logging.getLogger("hybridops")
_told: set[str] = set()
_MAX_TOLD = 8192


def once(message: str, level: int = logging.INFO) -> None:
    if (
        not torch.compiler.is_dynamo_compiling()
        and logger.isEnabledFor(level)
        and message not in _told
    ):
        if len(_told) >= _MAX_TOLD:
            _told.clear()
        _told.add(message)
        logger.log(level, message)


def warn(message: str) -> None:
    """For a fallback that the user should mend."""
    once(message)
    warnings.warn(message, stacklevel=3)
