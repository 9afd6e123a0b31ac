"""The hand-off from an SGLang prefill. Both servers get the request at once, with its room."""

from __future__ import annotations

from typing import Any

import msgspec

from kvbus.services.gateway.attempt import Attempt, beside, unless_failed
from kvbus.services.gateway.calls import Call, Name, invalid
from kvbus.services.gateway.client import Client
from kvbus.services.gateway.engines import answers, prompt_logprobs
from kvbus.services.gateway.members import Member
from kvbus.services.gateway.pool import Pair
from kvbus.services.gateway.routes import SGLANG_GENERATE


class _Sampling(msgspec.Struct):
    """The field of /generate's `sampling_params` that one room can't serve."""

    n: int | None = None


async def hand_off(client: Client, attempt: Attempt, pair: Pair) -> None:
    call, (prefill, decode) = attempt.call, pair
    _refuse_samples(call)
    attempt.output.room = attempt.room
    body = _body(call, prefill, attempt.room)
    for_decode = body if decode.engine == "sglang" else _vllm_body(call, prefill, attempt.room)

    async def run_prefill() -> bytes:
        whole = body | {"stream": False, "stream_options": None}
        async with answers.of(client, prefill, attempt, whole, stream=False) as answer:
            data = await anext(answer)
        attempt.prefilled(prefill)
        return data

    async with (
        beside(run_prefill()) as prefilled,
        answers.of(client, decode, attempt, for_decode, stream=call.stream) as answer,
    ):
        first = await unless_failed(prefilled, anext(answer))
        if prompt_logprobs.are_wanted(call):
            answer = prompt_logprobs.merged(call, await prefilled, first, answer)
            first = await anext(answer)
        await answers.relay(first, answer, decode, attempt)


def _refuse_samples(call: Call) -> None:
    """SGLang would give them all one room. On OpenAI's routes, they were split before."""
    counts = [call.get("n", int)]
    if call.route is SGLANG_GENERATE:
        given = call.get("sampling_params", _Sampling | list[_Sampling]) or []
        counts = [each.n for each in (given if isinstance(given, list) else [given])]
    if any((count or 1) > 1 for count in counts):
        raise invalid(
            "on this route, `n` must be 1: repeat the prompt, or use /v1/completions", "n"
        )


def _body(call: Call, prefill: Member, room: int) -> dict[str, Any]:
    given = call.get("rid", Name | list[Name])
    body: dict[str, Any] = {
        **call.body,
        # SGLang reads no header for a request's id, and refuses one that is running already.
        "rid": f"{room:016x}-{given if isinstance(given, str) else call.request_id}",
        "bootstrap_host": prefill.host,
        "bootstrap_port": prefill.bootstrap_port,
        "bootstrap_room": room,
    }
    if call.model in prefill.loras:  # SGLang would take its bare name for the base model
        body |= {"lora_path": call.model}
        if ":" in call.model:  # and would split this into a model and a LoRA
            body |= {"model": prefill.models[0]}
    return body


def _vllm_body(call: Call, prefill: Member, room: int) -> dict[str, Any]:
    """For a vLLM decode, with the ticket that an SGLang prefill does not write."""
    host = f"[{prefill.host}]" if ":" in (prefill.host or "") else prefill.host
    ticket = {
        "do_remote_prefill": True,
        "remote_engine": "sglang",
        "remote_engine_id": f"{host}:{prefill.bootstrap_port}",
        "remote_room": f"{room:016x}",
    }
    return {**call.body, "kv_transfer_params": ticket}
