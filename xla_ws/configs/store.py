"""Config files: JSON Lines that people edit and concatenate, and that several processes write."""

import contextlib
import dataclasses
import fcntl
import functools
import json
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from xla_ws.configs.entry import Entry, field_error, line, parse
from xla_ws.configs.keys.key import Key
from xla_ws.configs.version_1.old_keys import OldKey
from xla_ws.errors import ConfigError
from xla_ws.utils import atomic

type Table = Mapping[Key | OldKey, Entry]
type _Stored = tuple[Key | OldKey, Entry, bytes]
"""An entry of a file, with its key and its text."""

FILE_BYTES = 64 * 2**20
_PADDING = re.compile("[ \t\r\n\ufeff]*")
"""Concatenation can leave a byte order mark anywhere, and two entries on a line."""


def read(path: Path) -> Table:
    """Of several entries for one key, the most trusted counts, and of those the last."""
    with _naming(path, "read"), path.open("rb") as file:
        return _table(_contents(file, path), str(path))


def write(path: Path, entries: Mapping[Key, Entry]) -> None:
    """Each entry takes the place of those for its key, unless one of them is more trusted.

    All other lines stay as they are, even bad ones: no measurement is lost to another's edit. So
    do those of version 1, which may be for other fusions too.
    """
    with _naming(path, "write"), _locked(path) as file:
        old = _contents(file, path)
        if (new := _merged(old, entries)) != old:
            atomic.write(path, new)


def check_writable(path: Path) -> None:
    """Creates the file if it is missing, and reads it."""
    with _naming(path, "write"), _locked(path):
        tempfile.TemporaryFile(dir=path.resolve().parent).close()
    read(path)


@functools.lru_cache(maxsize=16)
def _table(data: bytes, name: str) -> Table:
    table: dict[Key | OldKey, Entry] = {}
    for number, text in enumerate(data.splitlines(), 1):
        for key, entry, _ in _entries(text, f"{name}:{number}"):
            if key not in table or entry.trust >= table[key].trust:
                table.pop(key, None)  # A table is in the order of the lines that count.
                table[key] = entry
    return table


def _entries(data: bytes, place: str) -> Iterator[_Stored]:
    """The entries on one line."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        for name, value in pairs:
            if name in fields:
                raise field_error(place, name, "it is given twice")
            fields[name] = value
        return fields

    decoder, end = json.JSONDecoder(object_pairs_hook=unique), 0
    try:
        text = data.decode()
        while (padding := _PADDING.match(text, end)) and (start := padding.end()) < len(text):
            record, end = decoder.raw_decode(text, start)
            yield *parse(record, place), text[start:end].encode()
    except UnicodeDecodeError:
        raise ConfigError(f"{place}: not UTF-8 text") from None
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise ConfigError(f"{place}: not JSON, with an entry to a line: {cause}") from None
    except (RecursionError, ValueError):
        raise ConfigError(f"{place}: it nests too deeply, or a number is too long") from None


def _merged(data: bytes, entries: Mapping[Key, Entry]) -> bytes:
    """The contents of a file after `write` has put `entries` into it."""
    newline = b"\r\n" if b"\r\n" in data else b"\n"
    lines = [(text, _good_entries(text)) for text in data.splitlines(keepends=True)]
    pending = _winners(entries, (x for _, found in lines for x in found))
    replaced, result = set(pending), []
    for text, found in lines:
        if replaced.isdisjoint(key for key, _, _ in found):
            result.append(text if text.endswith((b"\n", b"\r")) else text + newline)
            continue
        for key, _, own in found:
            if isinstance(key, OldKey) or key not in replaced:
                result.append(own + newline)
            elif key in pending:
                result.append(line(key, pending.pop(key)) + newline)
    result += [line(key, entry) + newline for key, entry in pending.items()]
    return b"".join(result)


def _winners(entries: Mapping[Key, Entry], stored: Iterable[_Stored]) -> dict[Key, Entry]:
    """The new entries that no stored one outranks. Each takes over its predecessor's note."""
    winners = dict(entries)
    for key, old, _ in stored:
        if isinstance(key, OldKey) or key not in winners:
            continue
        if old.trust > winners[key].trust:
            del winners[key]
        elif old.note:
            winners[key] = dataclasses.replace(winners[key], note=old.note)
    return winners


def _good_entries(text: bytes) -> list[_Stored]:
    try:
        return list(_entries(text, ""))
    except ConfigError:
        return []


def _contents(file: IO[bytes], path: Path) -> bytes:
    if len(data := file.read(FILE_BYTES + 1)) > FILE_BYTES:
        raise ConfigError(f"{path}: it is over {FILE_BYTES >> 20} MiB, which is the limit")
    return data


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[IO[bytes]]:
    """A writer replaces the file, so one who waited for its lock has to open it again."""
    if path.exists() and not path.is_file():
        raise ConfigError(f"{path}: cannot write configs: it is not a regular file")
    path.parent.mkdir(parents=True, exist_ok=True)
    while True:
        with path.open("a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if path.exists() and os.path.samestat(os.fstat(file.fileno()), path.stat()):
                file.seek(0)
                yield file
                return


@contextlib.contextmanager
def _naming(path: Path, verb: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = (error.strerror or str(error)).lower()
        raise ConfigError(f"{path}: cannot {verb} configs: {cause}") from None
