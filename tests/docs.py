"""The parts of the docs that come from the code. `python -m tests.docs` rewrites them."""

import dataclasses
import re
import typing
from pathlib import Path

from kvbus import limits
from kvbus.cli import ctl
from kvbus.config.settings import Settings
from kvbus.messages import wire
from kvbus.observability import catalog, servers
from kvbus.protocol import states
from kvbus.services.serving import settings as serving

DOCS = Path(__file__).parent.parent / "docs"

LIMITS = {
    "TOKENS_PER_ROOM": "Tokens in a room",
    "OPEN_ROOMS": "Open rooms on a rank",
    "UNCLAIMED_FAILURES": "Unclaimed failures on a rank",
    "PEERS": "Pairings of a rank",
    "RANKS_PER_INSTANCE": "Ranks in an instance",
    "LOOKED_UP_NAMES": "Instance names in use by a rank",
    "ALIASES": "Aliases of a rank",
    "LAYERS": "Layers",
    "BUFFERS_PER_POOL": "Buffers in a pool",
    "AUX_BYTES_PER_SLOT": "Bytes in an aux slot",
    "NAME_BYTES": "Bytes in a name, tag or version",
    "ORIGIN_KEYS": "Keys in a room's origin",
    "REASON_CHARS": "Characters in an abort's reason",
    "MESSAGE_BYTES": "Bytes in a message",
    "CHANNEL_BACKLOG_BYTES": "Bytes of messages waiting for one peer",
    "COMMAND_BYTES": "Bytes in an operator's command, or in a rank's answer",
    "WAITING_COMMANDS": "Commands waiting on a rank",
    "REMEMBERED_ROOMS": "Ended rooms that a rank remembers for `kvbus why`, and for late claims",
    "REPORTING_RANKS": "Ranks in a metrics service",
    "ROOM_ID": "A room id",
}


def table(headings, rows):
    return "".join(f"| {' | '.join(row)} |\n" for row in [headings, ["---"] * len(headings), *rows])


def options(kind=Settings, *bases):
    inherited = {field for base in bases for field in dataclasses.fields(base)}
    rows = [
        [f"`{o.name}`", "" if o.default in (None, ()) else f"`{o.default}`", o.metadata["meaning"]]
        for o in dataclasses.fields(kind)
        if o not in inherited
    ]
    return table(["Option", "Default", "Meaning"], rows)


def metrics(known=catalog.METRICS):
    rows = [
        [f"`{m.name}`", m.kind, ", ".join(f"`{label}`" for label in m.labels), m.meaning]
        for m in known.values()
    ]
    return table(["Metric", "Type", "Labels", "Meaning"], rows)


def command_table():
    rows = [
        [f"`{name}`", ", ".join(f"`{field}`" for field in kind.__struct_fields__), kind.__doc__]
        for name, kind in ctl.KNOWN.items()
    ]
    return table(["Command", "Arguments", "Does"], rows)


def limit_table():
    names = [name for name in vars(limits) if name.isupper()]
    return table(["What", "At most"], [[LIMITS[n], f"{getattr(limits, n):,}"] for n in names])


def messages():
    rows = [
        [kind.__name__, where, kind.__doc__.splitlines()[0]]
        for where, union in (("bus", wire.Body), ("channel", wire.Message))
        for kind in typing.get_args(union)
    ]
    return table(["Message", "On the", "Meaning"], rows)


def diagrams():
    text = ""
    rooms = {
        "A sender, or one claim": states.SENDER,
        "A sender of several claims": states.SHARED,
        "A receiver": states.RECEIVER,
    }
    for title, transitions in rooms.items():
        edges = [(a, event, b) for a, row in transitions.items() for event, b in row.items()]
        shown = dict.fromkeys(state for a, _, b in edges for state in (a, b))
        lines = ["stateDiagram-v2", "direction LR", f"[*] --> {states.State.GATHERING.name}"]
        lines += [f"{s.name}: {s.name} ({states.POLL[s].name})" for s in shown]
        lines += [f"{a.name} --> {b.name}: {event.name.lower()}" for a, event, b in edges]
        body = "\n    ".join(lines)
        text += f"\n{title}, with what `poll()` says in brackets:\n\n```mermaid\n{body}\n```\n"
    edges = [(a, event, b) for a, row in states.PAIRING.items() for event, b in row.items()]
    lines = ["stateDiagram-v2", "direction LR", f"[*] --> {edges[0][0].name}"]
    lines += [f"{a.name} --> {b.name}: {event.name.lower()}" for a, event, b in edges]
    body = "\n    ".join(lines)
    return f"{text}\nEither end of a pairing:\n\n```mermaid\n{body}\n```\n"


PARTS = {
    "options": options,
    "service_options": lambda: options(serving.ServiceSettings),
    "worker_options": lambda: options(serving.WorkerSettings, serving.ServiceSettings, Settings),
    "gateway_options": lambda: options(serving.GatewaySettings, serving.ServiceSettings, Settings),
    "metrics_options": lambda: options(serving.MetricsSettings, serving.ServiceSettings, Settings),
    "limits": limit_table,
    "messages": messages,
    "diagrams": diagrams,
    "metrics": metrics,
    "server_metrics": lambda: metrics(servers.METRICS),
    "commands": command_table,
}


def refreshed(text):
    pattern = re.compile(r"<!-- (\w+) -->\n.*?<!-- /\1 -->", re.DOTALL)
    return pattern.sub(lambda m: f"<!-- {m[1]} -->\n{PARTS[m[1]]()}<!-- /{m[1]} -->", text)


if __name__ == "__main__":
    for page in DOCS.glob("*.md"):
        page.write_text(refreshed(page.read_text()))
