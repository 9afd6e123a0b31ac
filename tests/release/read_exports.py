"""Facts about what the public modules export. None names an annotation or an internal module."""

import ast
import dataclasses
import enum
import functools
import importlib
import inspect
import sys

import msgspec

MODULES = ("kvbus", "kvbus.control", "kvbus.fake", "kvbus.transport", "kvbus.transport.conformance")
NEWER_MODULES = ("kvbus.weights",)  # which a released tree may lack

# Callers are handed these. Their constructors take kvbus's internals, and so are not public.
_MADE_BY_KVBUS = {"KVSender", "KVReceiver"}
_PROTOCOLS = {
    f"__{name}__"
    for name in ("enter", "exit", "len", "iter", "getitem", "contains", "bool", "call")
}


def facts():
    package = importlib.import_module("kvbus")
    newer = [name for name in NEWER_MODULES if hasattr(package, name.removeprefix("kvbus."))]
    exports = {
        f"{name}.{export}": value
        for name in (*MODULES, *newer)
        for export, value in _exports(importlib.import_module(name))
    }
    if hasattr(package, "__version__"):
        yield ("python kvbus.__version__",)
    for path, value in exports.items():
        subject = f"python {path}"
        if inspect.isclass(value):
            yield from _class(subject, value, exports)
        elif inspect.isfunction(value):
            yield from _function(subject, value, "function")
        else:
            yield (subject,)


def default(value):
    """A trait for a default. An object's repr could show internals, so only its presence counts."""
    if isinstance(value, enum.Enum):
        return f"default {value.name}"
    plain = type(value) in (type(None), bool, int, float, str, bytes, tuple, list, dict)
    return f"default {value!r}" if plain else "default object"


def _exports(module):
    own = [
        name
        for name, value in vars(module).items()
        if not name.startswith("_") and getattr(value, "__module__", "").startswith(module.__name__)
    ]
    names = getattr(module, "__all__", own)
    return [(name, getattr(module, name)) for name in names if hasattr(module, name)]


def _class(subject, kind, exports):
    bases = kind.__mro__[1:-1]
    public = [path for path, value in exports.items() if any(value is base for base in bases)]
    public += [base.__name__ for base in bases if base.__module__ == "builtins"]
    yield subject, "class", *(f"is a {base}" for base in sorted(public))
    members = _members(kind)
    if issubclass(kind, enum.Enum):
        for name, member in kind.__members__.items():
            members.discard(name)
            yield f"{subject}.{name}", f"value {member.value!r}"
    elif kind.__name__ not in _MADE_BY_KVBUS:
        yield from _constructor(subject, kind)
    for name in members:
        yield from _member(f"{subject}.{name}", kind, name)


def _members(kind):
    """Public names from every base that kvbus defines, whether or not the base is exported."""
    names = set()
    for base in kind.__mro__:
        if base.__module__.partition(".")[0] == "kvbus":
            names |= {*vars(base), *inspect.get_annotations(base)}
            names |= _set_on_self(base.__module__).get(base.__name__, set())
    return {name for name in names if not name.startswith("_") or name in _PROTOCOLS}


@functools.cache
def _set_on_self(module):
    """For each class of a module, the attributes that its methods assign."""
    return {
        kind.name: {
            node.attr
            for node in ast.walk(kind)
            if isinstance(node, ast.Attribute)
            and isinstance(node.ctx, ast.Store)
            and getattr(node.value, "id", None) == "self"
        }
        for kind in ast.parse(inspect.getsource(sys.modules[module])).body
        if isinstance(kind, ast.ClassDef)
    }


def _member(subject, kind, name):
    """A field, an instance attribute and a property are alike to a caller, and so they are here."""
    member = inspect.getattr_static(kind, name, None)
    required = ["required"] * (name in getattr(kind, "__abstractmethods__", ()))
    if name in _PROTOCOLS:
        yield subject, "method", *required
    elif isinstance(member, classmethod | staticmethod):
        yield from _function(subject, getattr(kind, name), "class method", *required)
    elif inspect.isfunction(member) and name not in getattr(kind, "__dataclass_fields__", ()):
        yield from _function(subject, member.__get__(kind), "method", *required)
    else:
        settable = ["settable"] * bool(isinstance(member, property) and member.fset)
        yield subject, "attribute", *settable, *required


def _function(subject, function, *traits):
    yield subject, *traits, *["async"] * inspect.iscoroutinefunction(function)
    yield from _parameters(subject, inspect.signature(function), {})


def _constructor(subject, kind):
    factories = {}
    if issubclass(kind, msgspec.Struct):
        factories = {f.name: f.default_factory for f in msgspec.structs.fields(kind)}
    elif dataclasses.is_dataclass(kind):
        factories = {f.name: f.default_factory for f in dataclasses.fields(kind)}
    elif issubclass(kind, Exception) and not inspect.isfunction(kind.__init__):
        return  # Python's own, which takes anything and has no signature
    made = {name: make() for name, make in factories.items() if callable(make)}
    yield from _parameters(subject, inspect.signature(kind), made)


def _parameters(subject, signature, made_defaults):
    for position, p in enumerate(signature.parameters.values()):
        if p.kind is p.VAR_POSITIONAL:
            yield f"{subject}(*)", f"position {position}"
        elif p.kind is p.VAR_KEYWORD:
            yield (f"{subject}(**)",)
        else:
            traits = [f"position {position}"] * (p.kind is not p.KEYWORD_ONLY)
            traits += ["keyword"] * (p.kind is not p.POSITIONAL_ONLY)
            value = made_defaults.get(p.name, p.default)
            need = "required" if value is p.empty else default(value)
            yield f"{subject}({p.name})", *traits, need
