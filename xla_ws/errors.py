"""The errors and warnings that xla_ws raises."""

import difflib
from collections.abc import Collection
from typing import NamedTuple


class XlaWsError(Exception):
    """The base of every error that a user can cause or mend."""


class OptionError(XlaWsError, ValueError):
    """An option is unknown or has a bad value."""


class InputError(XlaWsError):
    """A file or a target cannot be read as a program."""


class LimitError(InputError):
    """A program is too large or too deeply nested to be read."""


class CompatibilityError(XlaWsError):
    """The installed JAX lacks something that the hook needs."""


class BuildError(XlaWsError):
    """A chosen fusion could not be turned into a kernel."""


class SharedMemoryError(BuildError):
    """Even the kernel's smallest tile does not fit."""


class ParameterError(BuildError):
    """No kernel can have these block-level parameters."""

    def __init__(self, field: str, message: str) -> None:
        super().__init__(field, message)
        self.field, self.message = field, message

    def __str__(self) -> str:
        return self.message


class ConfigError(InputError):
    """A config file or an `xla_ws.config` attribute is malformed, or asks for the impossible."""


class XlaWsWarning(UserWarning):
    """The program runs and is right, but not in the way that the user asked for."""


class Reason(NamedTuple):
    """Why a dot stays with XLA."""

    name: str
    """A row of `docs/reasons.md`. Users' scripts match on it, so it does not change."""
    text: str
    """What the report says of this case."""


class Refusal(Exception):
    """A dot stays with XLA. It takes the fields of a `Reason`."""

    def __init__(self, name: str, text: str) -> None:
        super().__init__(name, text)
        self.reason = Reason(name, text)

    def __str__(self) -> str:
        return self.reason.text


class FinalRefusal(Refusal):
    """Every dot of the fusion group stays with XLA: none is tried again in a smaller fusion."""


def advice(word: str, known: Collection[str]) -> str:
    """What to tell someone who wrote `word`, which is not among `known`."""
    close = difflib.get_close_matches(word, known, n=1, cutoff=0.8)
    guess = f"did you mean {close[0]!r}? " if close else ""
    return f"{guess}choose from {', '.join(known)}"
