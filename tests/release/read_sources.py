"""Facts that are found by searching the package's source: adapters, options and loggers.

The adapters are never imported, because they need SGLang and vLLM.
"""

import ast
import dataclasses
import functools
import importlib
import sys
from pathlib import Path

from read_exports import default

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

# Who takes options, and one option by which to know their settings class under any name.
_OPTION_OWNERS = {
    "client": "nats_user",
    "manager": "peer_timeout",
    "worker": "pool_tokens",
    "gateway": "worker_timeout",
    "metrics": "series_expiry",
}


def facts():
    yield from _entry_points()
    yield from _adapters()
    yield from _options()
    yield from _loggers()


def project():
    return tomllib.loads(Path("pyproject.toml").read_text())["project"]


@functools.cache
def _sources():
    return {
        ".".join(path.with_suffix("").parts).removesuffix(".__init__"): path.read_text()
        for path in Path("kvbus").rglob("*.py")
    }


@functools.cache
def _parsed(module):
    return ast.parse(_sources()[module])


def _nodes(word):
    """Every node of each module that mentions the word."""
    for module, text in _sources().items():
        if word in text:
            yield from ((module, node) for node in ast.walk(_parsed(module)))


def _entry_points():
    for name in project().get("scripts", {}):
        yield (f"entry point console_scripts {name}",)  # its target is internal
    for group, entries in project().get("entry-points", {}).items():
        for name, target in entries.items():
            public = target.startswith("kvbus.integrations.")
            yield f"entry point {group} {name}", *[target] * public


def _adapters():
    for module in _sources():
        if not module.startswith("kvbus.integrations."):
            continue
        yield (f"adapter {module}",)
        for node in _parsed(module).body:
            if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__":
                for name in ast.literal_eval(node.value):
                    yield from _adapter_export(f"adapter {module}.{name}", module, name)


def _adapter_export(subject, module, name):
    """Follows imports to the definition, so that a name left only in `__all__` counts as gone."""
    for node in ast.walk(_parsed(module)):
        if isinstance(node, ast.ImportFrom) and node.module in _sources():
            for alias in node.names:
                if (alias.asname or alias.name) == name:
                    yield from _adapter_export(subject, node.module, alias.name)
        elif isinstance(node, ast.FunctionDef) and node.name == name:
            yield subject, "function"
        elif isinstance(node, ast.ClassDef) and node.name == name:
            yield subject, "class"
            for method in node.body:
                if isinstance(method, ast.FunctionDef) and not method.name.startswith("_"):
                    yield f"{subject}.{method.name}", "method"


def _options():
    for owner, known in _OPTION_OWNERS.items():
        for module, node in _nodes(f"    {known}:"):
            if isinstance(node, ast.ClassDef) and known in _declared(node):
                kind = getattr(importlib.import_module(module), node.name, None)
                if "nats" in getattr(kind, "__dataclass_fields__", ()):
                    for option in dataclasses.fields(kind):
                        yield f"option {owner} {option.name}", default(option.default)


def _declared(kind):
    return [ast.unparse(node.target) for node in kind.body if isinstance(node, ast.AnnAssign)]


def _loggers():
    for _, node in _nodes("getLogger"):
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("getLogger"):
            for name in node.args:
                if isinstance(name, ast.Constant) and "kvbus" in name.value:
                    yield (f"logger {name.value}",)
