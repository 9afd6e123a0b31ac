"""Serves a request for several sequences as several calls, since a room carries only one.

Each part has its own pair and its own retries. Their choices are renumbered into one answer.
"""

from __future__ import annotations

import asyncio
import contextlib
import re
from collections.abc import Awaitable, Callable, Iterable, Iterator
from dataclasses import replace
from typing import Annotated, Any, NamedTuple

import msgspec

from kvbus.services.gateway.calls import Call, Samples, invalid
from kvbus.services.gateway.output import Output, event
from kvbus.services.gateway.routes import COMPLETIONS, DONE

MOST_SEQUENCES = 1024
_AT_ONCE = 16  # or one request could fill every server
_BYTES_AT_ONCE = 4 << 20  # each running part has a copy of its body
_LIST_OF_PROMPTS = re.compile(rb'\[\s*["\[]')
_PROMPT_FIELDS = ("prompt_embeds", "prompt")
_Count = Annotated[int, msgspec.Meta(ge=1, le=MOST_SEQUENCES)]
_Seed = Annotated[int, msgspec.Meta(ge=-(1 << 63), le=(1 << 63) - 1)]
# A list's first items as JSON text. msgspec skips the rest, however many there are.
_FirstItems = msgspec.defstruct(
    "prompts",
    [(f"item{n}", msgspec.Raw, msgspec.Raw()) for n in range(MOST_SEQUENCES + 1)],
    array_like=True,
)


class Part(NamedTuple):
    """One call, and the index of its first choice. A prompt's first part counts its tokens."""

    call: Call
    first_choice: int
    counts_prompt: bool


def split(call: Call, *, by_sample: bool) -> list[Part]:
    """A part for each prompt, or for each sample if the servers can't share a room among them."""
    if not call.route.splits:
        return [Part(call, 0, True)]
    count, prompts = call.get("n", _Count) or 1, list(_by_prompt(call))
    if count * len(prompts) > MOST_SEQUENCES:
        raise invalid(f"a request may ask for at most {MOST_SEQUENCES} sequences", "prompt")
    if count == 1 or not by_sample:
        return [Part(each, number * count, True) for number, each in enumerate(prompts)]
    seed = call.get("seed", _Seed)
    # With one seed, the samples would be copies. vLLM counts them up too, and -1 is none.
    seeds = [{} if seed in (None, -1) else {"seed": seed + sample} for sample in range(count)]
    return [
        Part(each.changed(n=1, **seeds[sample]), number * count + sample, sample == 0)
        for number, each in enumerate(prompts)
        for sample in range(count)
    ]


async def serve(
    parts: list[Part], output: Output, serve_one: Callable[[Call, Output], Awaitable[None]]
) -> None:
    """If one part fails, the others are given up."""
    if len(parts) == 1:
        await serve_one(parts[0].call, output)
        return
    largest = max(sum(map(len, part.call.body.values())) for part in parts)
    at_once = min(_AT_ONCE, 1 + _BYTES_AT_ONCE // largest)
    groups: list[list[Part]] = []  # of one prompt's samples, which start together
    for part in parts:
        if part.counts_prompt or len(groups[-1]) == at_once:
            groups.append([])
        groups[-1].append(part)
    merged, waiting = _Merged(output), iter(groups)

    async def take_groups() -> None:
        for group in waiting:
            async with contextlib.AsyncExitStack() as stack:
                samples = Samples(len(group), stack) if len(group) > 1 else None
                await _all(
                    serve_one(replace(part.call, samples=samples), _PartOutput(part, merged))
                    for part in group
                )

    await _all(take_groups() for _ in groups[: at_once // len(groups[0])])
    await (merged.end_stream() if parts[0].call.stream else merged.end_whole())


async def _all(jobs: Iterable[Awaitable[None]]) -> None:
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def _by_prompt(call: Call) -> Iterator[Call]:
    """vLLM takes prompts as embeddings too, and puts those first."""
    given = [name for name in _PROMPT_FIELDS if call.route is COMPLETIONS and call.has(name)]
    if not given:
        yield call
    for name in given:
        value, others = call.body[name], {other: None for other in given if other != name}
        items: tuple[msgspec.Raw, ...] = (value,)
        if _LIST_OF_PROMPTS.match(value):
            items = msgspec.structs.astuple(msgspec.json.decode(value, type=_FirstItems))
        yield from (call.changed(**others, **{name: item}) for item in items if item)


class _Merged:
    """The parts' answers so far. The first to come gives the whole its id and its room."""

    def __init__(self, output: Output) -> None:
        self._output = output
        self._first: dict[str, Any] = {}
        self._choices: list[dict[str, Any]] = []
        self._usages: dict[int, dict[str, Any]] = {}
        self._writing = asyncio.Lock()

    def add_whole(self, part: Part, room: int | None, data: bytes) -> None:
        self._choices += self._renumbered(part, room, data)["choices"]

    async def add_events(self, part: Part, room: int | None, events: bytes) -> None:
        """A part's last events, its usage and its end, are held for those of the whole."""
        bodies = [
            self._renumbered(part, room, each.removeprefix(b"data:"))
            for each in events.split(b"\n\n")
            if each.startswith(b"data:") and not DONE.startswith(each)
        ]
        if data := b"".join(event(body) for body in bodies if body["choices"]):
            async with self._writing:
                await self._output.stream(data)

    async def end_whole(self) -> None:
        choices = sorted(self._choices, key=lambda choice: choice["index"])
        body = self._first | {"choices": choices, "usage": self._usage()}
        await self._output.whole(msgspec.json.encode(body))

    async def end_stream(self) -> None:
        usage = event(self._first | {"choices": [], "usage": self._usage()})
        await self._output.stream(usage + DONE if self._usages else DONE)

    def _renumbered(self, part: Part, room: int | None, data: bytes) -> dict[str, Any]:
        body: dict[str, Any] = {"choices": []}
        body |= msgspec.json.decode(data, type=dict[str, Any])
        if not self._first:
            self._first, self._output.room = body, room
        body |= {name: self._first[name] for name in ("id", "created") if name in self._first}
        for choice in body["choices"]:
            choice["index"] += part.first_choice
        if usage := body.get("usage"):
            self._usages[part.first_choice] = (
                usage if part.counts_prompt else _without_prompt(usage)
            )
            body["usage"] = self._usage() if body["choices"] and part.call.stream else None
        return body

    def _usage(self) -> Any:
        return _sum(list(self._usages.values()))


class _PartOutput:
    """The `Output` of one part."""

    def __init__(self, part: Part, merged: _Merged) -> None:
        self.room: int | None = None
        self.started = self.finished = False
        self._part = part
        self._merged = merged

    async def stream(self, events: bytes) -> None:
        self.started = True
        await self._merged.add_events(self._part, self.room, events)
        self.finished |= self._part.call.route.ends_stream(events)

    async def whole(self, body: bytes) -> None:
        self._merged.add_whole(self._part, self.room, body)
        self.started = self.finished = True


def _without_prompt(usage: dict[str, Any]) -> dict[str, Any]:
    kept = {name: value for name, value in usage.items() if not name.startswith("prompt_")}
    return kept | {"total_tokens": usage.get("completion_tokens")}


def _sum(values: list[Any]) -> Any:
    """Of counts, or of tables of them. Null counts for nothing."""
    if tables := [value for value in values if isinstance(value, dict)]:
        names = dict.fromkeys(name for table in tables for name in table)
        return {name: _sum([table.get(name) for table in tables]) for name in names}
    counts = [value for value in values if isinstance(value, int)]
    return sum(counts) if counts else None
