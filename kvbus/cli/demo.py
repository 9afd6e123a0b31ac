"""`kvbus demo`."""

from __future__ import annotations

import secrets
from typing import Annotated, Any

import typer
from rich.table import Table

from kvbus.cli.common import NatsServerPath, checked, notes, on_a_bus, out, size, with_flags
from kvbus.config.settings import Settings
from kvbus.errors import KVBusError, UsageError, printable
from kvbus.services import devices
from kvbus.services.serving.settings import MODEL
from kvbus.services.workers.model import check_installed
from kvbus.tools.local.child import Child

PROMPT = "Explain in two sentences why the sky is blue."
_WORKER = "kvbus.services.workers.single:SingleWorker"


@with_flags(Settings)
def demo(
    *,
    prompt: Annotated[str, typer.Option(help="What to ask.")] = PROMPT,
    model: Annotated[str, typer.Option(help="A Hugging Face hub name, or a folder.")] = MODEL,
    device: Annotated[
        str,
        typer.Option(
            envvar="KVBUS_DEVICE",
            help="cpu, cuda or cuda:N; or prefill's and decode's, like cuda:0,cuda:1.",
        ),
    ] = devices.HOST,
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
    prefill_device, decode_device = devices.parse_pair("--device", device)
    _check_inputs(prompt, model)
    devices.check(prefill_device, decode_device)
    run = secrets.token_hex(4)
    with on_a_bus(options, nats_server) as options:

        def worker(role: str, page_size: int, device: str) -> Child:
            name = f"demo-{role}-{run}"
            own = {"model": model, "page_size": page_size, "pool_tokens": pool_tokens}
            own |= {"device": device}
            return Child(name, _WORKER, {"role": role, "name": name, "options": options | own})

        with (
            worker("prefill", prefill_page_size, prefill_device) as prefill,
            worker("decode", decode_page_size, decode_device) as decode,
        ):
            with notes.status("Loading the model in two workers"):
                prefill.ready()
                decode.ready()
            answer = _answer(prefill, decode, prompt, max_tokens)
            if verify:
                with notes.status("Running plain generate()"):
                    _compare(answer, prefill.call("reference", prompt, max_tokens))


def _check_inputs(prompt: str, model: str) -> None:
    for what, text in (("prompt", prompt), ("model", model)):
        if not text.strip():
            raise UsageError(f"the {what} is empty")
        if text.encode(errors="replace").decode() != text:
            raise UsageError(f"the {what} is not valid UTF-8")
    check_installed(model)


def _answer(prefill: Child, decode: Child, prompt: str, max_tokens: int) -> list[int]:
    room, answer = secrets.randbits(64), []
    num_tokens = prefill.call("prefill", room, prompt, max_tokens)["num_tokens"]
    decode.begin("decode", room, prefill.name, num_tokens, max_tokens)
    [stats] = [sent["stats"] for sent in prefill.items()]
    for output in decode.items():
        answer.append(output["token"])
        typer.echo("".join(c if c in "\n\t" else printable(c) for c in output["text"]), nl=False)
    typer.echo("\n")

    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold")
    table.add_row("processes", f"prefill {prefill.pid}, decode {decode.pid}")
    table.add_row("transport", f"{stats['transport']}, first token by {stats['aux_path']}")
    table.add_row("bytes", f"{stats['bytes']:,} ({size(stats['bytes'])}), {num_tokens} tokens")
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
