"""Imports what needs the `bench` extra."""

import importlib
from types import ModuleType

from xla_ws.errors import XlaWsError


def load(module: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        missing = (error.name or module).partition(".")[0]
        raise XlaWsError(
            f"{purpose} needs {missing}: install it, or xla_ws with its `bench` extra"
        ) from None
