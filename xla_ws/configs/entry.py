"""What is stored for one fusion, and the checks on its way in. `docs/tuning.md` has the format."""

import dataclasses
import json
import reprlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from xla_ws.cards import CARDS
from xla_ws.configs.key import KINDS, Key
from xla_ws.emitters import parameters
from xla_ws.errors import ConfigError, ParameterError, advice

VERSION = 1
PARAMETERS = tuple(x.name for x in dataclasses.fields(parameters.BlockLevelParameters))

_KEY = tuple(x.name for x in dataclasses.fields(Key))
_TIMES = "seconds", "xla_seconds"
_STORED = "run", "parameters", "basis", *_TIMES, "note"
_BASES = "estimated", "partial", "measured"
"""From the least trusted."""


@dataclass(frozen=True)
class Entry:
    run: str = "kernel"
    """Or `xla`."""
    parameters: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Some or all. With `run="xla"` they serve under `force`."""
    basis: str | None = None
    """None if a person wrote it."""
    seconds: float | None = None
    xla_seconds: float | None = None
    """Both are of all the kernels that stand or fall with this one."""
    note: str | None = None
    place: str = dataclasses.field(default="", compare=False)
    is_shipped: bool = dataclasses.field(default=False, compare=False)

    @property
    def trust(self) -> int:
        return _BASES.index(self.basis or "measured")

    @property
    def is_final(self) -> bool:
        return self.trust == len(_BASES) - 1

    @property
    def origin(self) -> str:
        return self.place + (f" ({self.basis})" if self.basis else "")


class Fields:
    """A mapping that a user wrote. Every error names the place and the field."""

    def __init__(self, given: Mapping[str, Any], place: str) -> None:
        self.given, self.place = given, place

    def error(self, name: str, expected: str) -> ConfigError:
        if name not in self.given:
            return field_error(self.place, name, "it is missing")
        return field_error(self.place, name, f"expected {expected}, not {_shown(self.given[name])}")

    def check_version(self, default: int | None = None) -> None:
        version = self.given.get("version", default)
        if type(version) is not int or version < 1:
            raise self.error("version", str(VERSION))
        if version > VERSION:
            message = f"a later xla_ws wrote version {version}; this one reads up to {VERSION}"
            raise field_error(self.place, "version", message)

    def check_names(self, known: Collection[str]) -> None:
        for name in (name for name in self.given if name not in known):
            raise field_error(self.place, name, f"there is no such field; {advice(name, known)}")

    def text(self, name: str, choices: Collection[str] = ()) -> str:
        value = self.given.get(name)
        if not isinstance(value, str) or (choices and value not in choices):
            raise self.error(name, " or ".join(map(json.dumps, choices)) or "text")
        return value

    def optional_text(self, name: str, choices: Collection[str] = ()) -> str | None:
        return None if self.given.get(name) is None else self.text(name, choices)

    def table(self, name: str) -> "Fields":
        if not isinstance(value := self.given.get(name), dict):
            raise self.error(name, "an object")
        return Fields(value, self.place)

    def size(self, name: str) -> int:
        if type(value := self.given[name]) is not int or value < 0:
            raise self.error(name, "a size")
        return value

    def seconds(self, name: str) -> float | None:
        value = self.given.get(name)
        if value is not None and not (type(value) in (int, float) and 0 <= value < 2**63):
            raise self.error(name, "a number of seconds")
        return value

    def run(self) -> str:
        return self.optional_text("run", ("kernel", "xla")) or "kernel"

    def parameters(self) -> Mapping[str, Any]:
        self.check_names(PARAMETERS)
        try:
            parameters.check(self.given)
        except ParameterError as error:
            raise field_error(self.place, error.field, str(error)) from None
        return self.given


def parse(record: Any, place: str) -> tuple[Key, Entry]:
    """The kinds and the parameters of a card that we do not know are not ours to judge."""
    if not isinstance(record, dict):
        raise ConfigError(f"{place}: expected an object, not {_shown(record)}")
    fields = Fields(record, place)
    fields.check_version()
    fields.check_names(("version", *_KEY, *_STORED))
    card, shape = fields.text("card").strip().lower(), fields.table("shape")
    given = fields.table("parameters") if "parameters" in record else Fields({}, place)
    key = Key(
        card,
        fields.text("kind", KINDS if card in CARDS else ()),
        tuple((name, shape.size(name)) for name in sorted(shape.given)),
        *(" ".join(fields.text(name).split()) for name in ("dtypes", "layout", "expression")),
    )
    if card in CARDS:
        shape.check_names(sizes := ("batch", "m", "n", "k", *"v" * (key.kind == "attention")))
        for name in (name for name in sizes if name not in shape.given):
            raise shape.error(name, "a size")
    return key, Entry(
        fields.run(),
        given.parameters() if card in CARDS else given.given,
        fields.optional_text("basis", _BASES),
        fields.seconds("seconds"),
        fields.seconds("xla_seconds"),
        fields.optional_text("note"),
        place,
    )


def line(key: Key, entry: Entry) -> bytes:
    fields = {name: x for name in _STORED if (x := getattr(entry, name)) not in (None, {})}
    times = {name: float(f"{fields[name]:.4g}") for name in _TIMES if name in fields}
    record = {"version": VERSION, **key.to_dict(), **fields, **times}
    return json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace")


def field_error(place: str, field: str, message: str) -> ConfigError:
    return ConfigError(f"{place}: field {_shown(field)}: {message}")


def _shown(value: Any) -> str:
    is_plain = value is None or isinstance(value, bool) or (type(value) is str and len(value) < 40)
    return json.dumps(value) if is_plain else reprlib.repr(value)
