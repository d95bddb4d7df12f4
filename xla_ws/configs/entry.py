"""What is stored for one fusion, and the checks on its way in. `docs/tuning.md` has the format."""

import dataclasses
import json
import reprlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from xla_ws.configs.keys.key import REQUIRED, Key
from xla_ws.configs.version_1 import old_parameters
from xla_ws.configs.version_1.old_keys import OLD_CARDS, OldKey
from xla_ws.emitters import parameters
from xla_ws.errors import ConfigError, ParameterError, advice
from xla_ws.launch.kinds import CONFIGURABLE
from xla_ws.targets.cards import CARDS

VERSION = 2
PARAMETERS = tuple(parameters.STORED)

_KEYS: dict[int, type[Key] | type[OldKey]] = {1: OldKey, 2: Key}
_TIMES = "seconds", "xla_seconds"
_STORED = "run", "parameters", "basis", *_TIMES, "copies", "note", "expression"
_BASES = "estimated", "partial", "measured"
"""From the least trusted to the most."""


@dataclass(frozen=True)
class Entry:
    run: str = "kernel"
    """Or `xla`."""
    parameters: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Some or all. With `run="xla"` they serve under `force`."""
    basis: str | None = None
    """How a tool came by it, or None if a person wrote it."""
    seconds: float | None = None
    xla_seconds: float | None = None
    """Both are of all the kernels that stand or fall with this one."""
    note: str | None = None
    expression: str | None = None
    """That of the fusion that it was written for. It is no part of the key."""
    copies: tuple[str, ...] = ()
    """The inputs that XLA had to write for the kernels, and whose time `seconds` includes."""
    place: str = dataclasses.field(default="", compare=False)
    """Where it was read from, for messages. This and the fields below are not stored."""
    is_adaptable: bool = dataclasses.field(default=False, compare=False)
    """It was written for a kernel that differs, so a parameter that does not fit is no error."""
    refitted: tuple[str, ...] = dataclasses.field(default=(), compare=False)
    """The parameters that were taken out for that reason."""

    @property
    def trust(self) -> int:
        return _BASES.index(self.basis or "measured")

    @property
    def is_final(self) -> bool:
        """Whether the tuner has nothing to add to it."""
        return self.trust == len(_BASES) - 1

    @property
    def origin(self) -> str:
        origin = self.place + (f" ({self.basis})" if self.basis else "")
        if self.refitted:
            origin += f", without its {', '.join(self.refitted)}, which did not fit"
        return origin

    def from_version_1(self, kind: str) -> "Entry":
        is_adaptable = old_parameters.may_not_fit(kind, self.parameters)
        return dataclasses.replace(self, is_adaptable=is_adaptable)


class Fields:
    """A mapping that a user wrote. Every error names the place and the field."""

    def __init__(self, given: Mapping[str, Any], place: str) -> None:
        self.given, self.place = given, place

    def error(self, name: str, expected: str) -> ConfigError:
        if name not in self.given:
            return field_error(self.place, name, "it is missing")
        return field_error(self.place, name, f"expected {expected}, not {_shown(self.given[name])}")

    def version(self) -> int:
        version = self.given.get("version")
        if type(version) is not int or version < 1:
            raise self.error("version", f"1 or {VERSION}")
        if version > VERSION:
            message = f"a later xla_ws wrote version {version}; this one reads up to {VERSION}"
            raise field_error(self.place, "version", message)
        return version

    def check_names(self, known: Collection[str]) -> None:
        for name in self.given:
            if name not in known:
                message = f"there is no such field; {advice(name, known)}"
                raise field_error(self.place, name, message)

    def text(self, name: str, choices: Collection[str] = ()) -> str:
        value = self.given.get(name)
        if not isinstance(value, str) or (choices and value not in choices):
            raise self.error(name, " or ".join(map(json.dumps, choices)) or "text")
        return value

    def words(self, name: str, is_required: bool) -> str:
        """Text in which the amount of white space does not matter."""
        text = self.text(name) if is_required else self.optional_text(name)
        return " ".join((text or "").split())

    def optional_text(self, name: str, choices: Collection[str] = ()) -> str | None:
        return None if self.given.get(name) is None else self.text(name, choices)

    def texts(self, name: str) -> tuple[str, ...]:
        value = self.given.get(name, [])
        if not isinstance(value, list) or not all(isinstance(x, str) for x in value):
            raise self.error(name, "a list of texts")
        return tuple(value)

    def table(self, name: str) -> "Fields":
        value = self.given.get(name)
        if not isinstance(value, dict):
            raise self.error(name, "an object")
        return Fields(value, self.place)

    def size(self, name: str) -> int:
        value = self.given[name]
        if type(value) is not int or value < 0:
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


def parse(record: Any, place: str) -> tuple[Key | OldKey, Entry]:
    """The kinds and the parameters of a card that we do not know are not ours to judge."""
    if not isinstance(record, dict):
        raise ConfigError(f"{place}: expected an object, not {_shown(record)}")
    fields = Fields(record, place)
    key = _key(fields)
    given = fields.table("parameters") if "parameters" in record else Fields({}, place)
    return key, Entry(
        run=fields.run(),
        parameters=given.parameters() if _is_known(key.card, type(key)) else given.given,
        basis=fields.optional_text("basis", _BASES),
        seconds=fields.seconds("seconds"),
        xla_seconds=fields.seconds("xla_seconds"),
        note=fields.optional_text("note"),
        expression=fields.words("expression", is_required=False) or None,
        copies=fields.texts("copies"),
        place=place,
    )


def _is_known(card: str, key_type: type[Key | OldKey]) -> bool:
    return card in (OLD_CARDS if key_type is OldKey else CARDS)


def _key(fields: Fields) -> Key | OldKey:
    """In both versions a key is a card, a kind, a shape and then some texts."""
    key_type = _KEYS[fields.version()]
    names = [x.name for x in dataclasses.fields(key_type)]
    fields.check_names(dict.fromkeys(("version", *names, *_STORED)))
    card, shape = fields.text("card").strip().lower(), fields.table("shape")
    kind = fields.text("kind", CONFIGURABLE if _is_known(card, key_type) else ())
    sizes = tuple((name, shape.size(name)) for name in sorted(shape.given))
    texts = [fields.words(name, name in REQUIRED or key_type is OldKey) for name in names[3:]]
    if _is_known(card, key_type):
        expected = CONFIGURABLE[kind].size_names
        shape.check_names(expected)
        for name in expected:
            if name not in shape.given:
                raise shape.error(name, "a size")
    return key_type(card, kind, sizes, *texts)


def line(key: Key, entry: Entry) -> bytes:
    """The entry as a line of a file, without its empty fields."""
    record: dict[str, Any] = {"version": VERSION, **key.to_dict()}
    for name in _STORED:
        value = getattr(entry, name)
        if value not in (None, {}, ()):
            record[name] = float(f"{value:.4g}") if name in _TIMES else value
    return json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace")


def field_error(place: str, field: str, message: str) -> ConfigError:
    return ConfigError(f"{place}: field {_shown(field)}: {message}")


def _shown(value: Any) -> str:
    is_plain = value is None or isinstance(value, bool) or (type(value) is str and len(value) < 40)
    return json.dumps(value) if is_plain else reprlib.repr(value)
