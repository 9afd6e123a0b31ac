"""`kvbus demo`."""

from __future__ import annotations

import importlib.util
import secrets
from typing import Annotated, Any

import typer
from rich.table import Table

from kvbus.apps.local.child import Child
from kvbus.cli.common import NatsServerPath, checked, notes, on_a_bus, out, size, with_manager_flags
from kvbus.errors import KVBusError, UsageError, printable

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Explain in two sentences why the sky is blue."
_WORKERS = "kvbus.apps.workers.worker"


@with_manager_flags
def demo(
    *,
    prompt: Annotated[str, typer.Option(help="What to ask.")] = PROMPT,
    model: Annotated[str, typer.Option(help="A Hugging Face hub name, or a folder.")] = MODEL,
    verify: Annotated[
        bool, typer.Option("--verify", help="Fail unless plain generate() gives the same tokens.")
    ] = False,
    max_tokens: Annotated[int, typer.Option(min=1, help="The longest answer.")] = 96,
    pool_tokens: Annotated[int, typer.Option(min=1, help="The size of each pool.")] = 4096,
    prefill_page_size: Annotated[int, typer.Option(min=1, help="Tokens a page on prefill.")] = 16,
    decode_page_size: Annotated[int, typer.Option(min=1, help="Tokens a page on decode.")] = 16,
    nats_server: NatsServerPath = None,
    options: dict[str, Any],
) -> None:
    """Prefill a prompt in one process, and decode the answer in another."""
    checked(options)
    _check_inputs(prompt, model)
    run = secrets.token_hex(4)
    with on_a_bus(options, nats_server) as options:

        def worker(kind: str, page_size: int) -> Child:
            name = f"demo-{kind.lower()}-{run}"
            arguments = {"name": name, "model": model, "options": options}
            sizes = {"page_size": page_size, "pool_tokens": pool_tokens}
            return Child(name, f"{_WORKERS}:{kind}Worker", {**arguments, **sizes})

        with (
            worker("Prefill", prefill_page_size) as prefill,
            worker("Decode", decode_page_size) as decode,
        ):
            with notes.status("Loading the model in two workers"):
                prefill.ready()
                tokens = prefill.call("encode", prompt, max_tokens)
                decode.ready()
            answer = _answer(prefill, decode, tokens, max_tokens)
            if verify:
                with notes.status("Running plain generate()"):
                    _compare(answer, prefill.call("reference", tokens, max_tokens))


def _check_inputs(prompt: str, model: str) -> None:
    for what, text in (("prompt", prompt), ("model", model)):
        if not text.strip():
            raise UsageError(f"the {what} is empty")
        if text.encode(errors="replace").decode() != text:
            raise UsageError(f"the {what} is not valid UTF-8")
    for module in ("torch", "transformers"):
        if importlib.util.find_spec(module) is None:
            raise KVBusError(
                f"the demo needs {module}, from kvbus's [serve] extra: "
                "run pip install '.[serve]' in a clone of kvbus"
            )


def _answer(prefill: Child, decode: Child, tokens: list[int], max_tokens: int) -> list[int]:
    room, answer = secrets.randbits(64), []
    decode.begin("decode", prefill.name, room, len(tokens), max_tokens)
    stats = prefill.call("prefill", room, tokens)
    for token, text in decode.items():
        answer.append(token)
        typer.echo("".join(c if c in "\n\t" else printable(c) for c in text), nl=False)
    typer.echo("\n")

    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold")
    table.add_row("processes", f"prefill {prefill.pid}, decode {decode.pid}")
    table.add_row("transport", f"{stats['transport']}, first token by {stats['aux_path']}")
    table.add_row("bytes", f"{stats['bytes']:,} ({size(stats['bytes'])}), {len(tokens)} tokens")
    table.add_row("hand-off", f"{stats['handoff_s'] * 1e3:.1f} ms, from send to Success")
    table.add_row("rate", f"{stats['bytes'] / stats['wire_s'] / 1e9:.2f} GB/s on the wire")
    out.print(table)
    return answer


def _compare(answer: list[int], reference: list[int]) -> None:
    if answer != reference:
        pairs = enumerate(zip(answer, reference, strict=False))
        at = next((i for i, (a, b) in pairs if a != b), min(len(answer), len(reference)))
        raise KVBusError(f"the answer differs from plain generate() at token {at}")
    out.print(f"Verified: all {len(answer)} tokens equal plain generate().", style="green")
