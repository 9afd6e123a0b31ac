"""The bodies that an SGLang prefill and its decode get for a call."""

from __future__ import annotations

from typing import Any

import msgspec

from kvbus.services.gateway.calls import Call, Name, invalid
from kvbus.services.gateway.engines import sglang_marks
from kvbus.services.gateway.members import Member
from kvbus.services.gateway.pool import Pair
from kvbus.services.gateway.routes import SGLANG_GENERATE

Body = dict[str, Any]


class _Sampling(msgspec.Struct):
    """The field of /generate's `sampling_params` that one room can't serve."""

    n: int | None = None


def bodies(call: Call, pair: Pair, room: int, marks: list[msgspec.Raw]) -> tuple[Body, Body]:
    """Prefill's and decode's. `marks` are those of the answer so far, if it is resumed."""
    _refuse_samples(call)
    body = _body(call, pair.prefill, room) | ({sglang_marks.FIELD: marks} if marks else {})
    for_prefill = body | {"stream": False, "stream_options": None}
    if pair.decode.engine != "sglang":
        return for_prefill, _vllm_body(call, pair.prefill, room)
    if sglang_marks.are_wanted(call, pair.decode):
        body[sglang_marks.FIELD] = marks
    return for_prefill, body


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


def _body(call: Call, prefill: Member, room: int) -> Body:
    given = call.get("rid", Name | list[Name])
    body: Body = {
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


def _vllm_body(call: Call, prefill: Member, room: int) -> Body:
    """For a vLLM decode, with the ticket that an SGLang prefill does not write."""
    host = f"[{prefill.host}]" if ":" in (prefill.host or "") else prefill.host
    ticket = {
        "do_remote_prefill": True,
        "remote_engine": "sglang",
        "remote_engine_id": f"{host}:{prefill.bootstrap_port}",
        "remote_room": f"{room:016x}",
    }
    return {**call.body, "kv_transfer_params": ticket}
