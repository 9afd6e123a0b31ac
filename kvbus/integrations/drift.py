"""Checks that an engine still has each name and signature that an adapter relies on.

Engines rename things between releases, and Python notices only some of that. An attribute that
the engine sets under a new name, or a hook on a method that has gone, fails in silence, and
the adapter then reads unfinished pages. So each adapter lists what it needs, and checks the list
at start.

A target is written "package.module:Class.attribute".
"""

from __future__ import annotations

import ast
import contextlib
import dis
import importlib
import importlib.util
import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import CodeType
from typing import Any, Protocol

from kvbus import UsageError

_SHOWN = 6


class Need(Protocol):
    """One thing that an adapter relies on."""

    def missing(self) -> Iterator[str]:
        """A phrase for each part of it that the engine lacks."""


@dataclass(frozen=True)
class Has:
    """`target` exists, and so does each of `members`, which are separated by spaces.

    A class's member is an attribute, a field, or something that one of its methods assigns.
    """

    target: str
    members: str = ""

    def missing(self) -> Iterator[str]:
        owner = _find(self.target)
        for member in self.members.split():
            if not hasattr(owner, member) and not _instances_have(owner, member):
                yield f"{_short(self.target)}.{member}"


@dataclass(frozen=True)
class Takes:
    """The adapter calls `target` with so many positional arguments, and with these keywords.

    A method's `self` counts as one.
    """

    target: str
    positional: int
    keywords: str = ""

    def missing(self) -> Iterator[str]:
        signature = inspect.signature(_find(self.target))
        try:
            signature.bind(*[None] * self.positional, **dict.fromkeys(self.keywords.split()))
        except TypeError as error:
            yield f"the signature of {_short(self.target)} that kvbus calls ({error})"


@dataclass(frozen=True)
class Passes:
    """The engine calls the adapter as it would call `target`, with no parameter but `known`.

    So a new parameter is a refusal, even an optional one: to ignore it may give wrong answers.
    `known` is a function of the adapter's with the same parameters, or their names.
    """

    target: str
    known: Callable[..., Any] | str

    def missing(self) -> Iterator[str]:
        known = self.known.split() if isinstance(self.known, str) else _parameters(self.known)
        theirs = _parameters(_find(self.target))
        if unknown := [name for name in theirs if name not in known]:
            yield f"a {_short(self.target)} without the new parameter {', '.join(unknown)}"
        elif (ordered := _parameters(_find(self.target), positional=True)) != [
            name for name in known if name in ordered
        ]:
            yield f"the order of the parameters of {_short(self.target)}"


@dataclass(frozen=True)
class Mentions:
    """The code of `target`, a function, class or module, uses each of these names.

    This is for what the engine does to the adapter's objects, such as to set an attribute.
    """

    target: str
    names: str

    def missing(self) -> Iterator[str]:
        words = {word for code in _code_of(_find(self.target)) for word in _words(code)}
        for name in self.names.split():
            if name not in words:
                yield f"the use of {name} in {_short(self.target)}"


@dataclass(frozen=True)
class Calls:
    """The source of the module `target` uses each of these attributes of something."""

    target: str
    names: tuple[str, ...]

    def missing(self) -> Iterator[str]:
        used = {node.attr for node in _source(self.target) if isinstance(node, ast.Attribute)}
        yield from (f"a use of {name} in {self.target}" for name in self.names if name not in used)


@dataclass(frozen=True)
class Defines:
    """The source of `target`, which is "module:Class", has each of these methods."""

    target: str
    members: str

    def missing(self) -> Iterator[str]:
        module, _, name = self.target.partition(":")
        classes = [n for n in _source(module) if isinstance(n, ast.ClassDef) and n.name == name]
        methods = {getattr(node, "name", None) for each in classes for node in each.body}
        yield from (f"{name}.{member}" for member in self.members.split() if member not in methods)


def check(engine: str, version: str, supported: str, needs: Iterable[Need]) -> None:
    """Raise one sentence that names all that is missing. `supported` is a range, in words."""
    missing: dict[str, None] = {}
    for need in needs:
        try:
            missing |= dict.fromkeys(need.missing())
        except _NotFound as error:
            missing[str(error)] = None
    if missing:
        named = list(missing)
        more = f", and {len(named) - _SHOWN} more" if len(named) > _SHOWN else ""
        raise UsageError(
            f"kvbus can't run in {engine} {version}, which lacks "
            f"{', '.join(named[:_SHOWN])}{more}; it was tested with {engine} {supported}"
        )


def has(target: str, member: str) -> bool:
    """For choosing between the needs of two releases, whatever number a build has."""
    try:
        return hasattr(_find(target), member)
    except _NotFound:
        return False


class _NotFound(Exception):
    """A target's module or name does not exist."""


def _find(target: str) -> Any:
    module, _, path = target.partition(":")
    try:
        found = importlib.import_module(module)
    except ImportError as error:
        raise _NotFound(f"the module {module} ({error})") from None
    for name in filter(None, path.split(".")):
        try:
            found = getattr(found, name)
        except AttributeError:
            raise _NotFound(f"{module}.{path}") from None
    return found


def _source(module: str) -> Iterator[ast.AST]:
    """A module's syntax, without importing it: a worker's code may open a GPU in any process."""
    with contextlib.suppress(ImportError):
        spec = importlib.util.find_spec(module)
        if spec and spec.origin:
            yield from ast.walk(ast.parse(Path(spec.origin).read_bytes()))


def _short(target: str) -> str:
    module, _, path = target.partition(":")
    return path or module


def _parameters(function: Any, *, positional: bool = False) -> list[str]:
    kinds = ["POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD", *([] if positional else ["KEYWORD_ONLY"])]
    parameters = inspect.signature(function).parameters.values()
    return [each.name for each in parameters if each.kind.name in kinds and each.name != "self"]


def _instances_have(owner: Any, name: str) -> bool:
    for base in getattr(owner, "__mro__", ()):
        if name in inspect.get_annotations(base):
            return True
        for code in _code_of(base):
            steps = dis.get_instructions(code) if name in code.co_names else ()
            if any(step.opname == "STORE_ATTR" and step.argval == name for step in steps):
                return True
    return False


def _code_of(owner: Any) -> Iterator[CodeType]:
    """The compiled code of a function, or of all that a class or module itself defines."""
    if inspect.ismodule(owner):
        for member in vars(owner).values():
            if getattr(member, "__module__", None) == owner.__name__:
                yield from _code_of(member)
    elif inspect.isclass(owner):
        for member in vars(owner).values():
            if not inspect.isclass(member):
                yield from _code_of(member)
    elif isinstance(owner, property):
        yield from _code_of(owner.fget)
    elif inspect.isroutine(owner) and (code := getattr(inspect.unwrap(owner), "__code__", None)):
        yield from _nested(code)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _words(code: CodeType) -> Iterator[str]:
    """Attribute and global names, keywords of calls, and strings such as `getattr` takes."""
    yield from code.co_names
    for constant in code.co_consts:
        items = constant if isinstance(constant, tuple) else (constant,)
        yield from (item for item in items if isinstance(item, str))
