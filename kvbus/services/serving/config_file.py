"""A TOML file of options. Keys at the top are for every service, and a table is for one."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Any

from kvbus.config.options import Stored
from kvbus.errors import UsageError, describe, hint
from kvbus.services.serving.settings import SERVICES

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_KEYS = {service: kind.__dataclass_fields__.keys() for service, kind in SERVICES.items()}
_ANY_KEY = {key for keys in _KEYS.values() for key in keys}


def read(path: str, service: str | None) -> dict[str, Stored]:
    """The values for one service, or the shared ones. Any misspelt key in the file raises."""
    try:
        document = tomllib.loads(Path(os.path.expanduser(path)).read_text("utf-8-sig"))
    except OSError as error:
        raise UsageError(f"can't read {path}: {describe(error)}") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8, as TOML must be") from None
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from None

    shared: dict[str, Stored] = {}
    own: dict[str, Stored] = {}
    for key, value in _by_option(document, path).items():
        if key in SERVICES:
            table = _table(path, key, value)
            own = table if key == service else own
        elif key in _ANY_KEY:
            shared[key] = Stored(f"{key} in {path}", value)
        else:
            raise UsageError(f"unknown key {key!r} in {path}{hint(key, [*_ANY_KEY, *SERVICES])}")
    return shared | own


def _by_option(table: dict[str, Any], where: str) -> dict[str, Any]:
    """The table under its options' own names. A key may be spelt as the flag or variable is."""
    values: dict[str, Any] = {}
    for key, value in table.items():
        name = key.lower().replace("-", "_").removeprefix("kvbus_")
        if name in values:
            raise UsageError(f"{name} is given twice in {where}")
        values[name] = value
    return values


def _table(path: str, service: str, table: Any) -> dict[str, Stored]:
    if not isinstance(table, dict):
        raise UsageError(f"{service} in {path} must be a table, written [{service}]")
    where = f"[{service}] of {path}"
    table = _by_option(table, where)
    for key in sorted(table.keys() - _KEYS[service]):
        raise UsageError(f"unknown key {key!r} in {where}{hint(key, _KEYS[service])}")
    return {key: Stored(f"{key} in {where}", value) for key, value in table.items()}
