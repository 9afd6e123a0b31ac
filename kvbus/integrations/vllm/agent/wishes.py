"""What kvbus's gateway asks of one request, in `kv_transfer_params.kvbus`, and whether it can."""

from __future__ import annotations

import copy
import functools
from typing import Annotated, Any

import msgspec
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams

KEY = "kvbus"
_Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 31)]
_Room = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{16}\Z")]

# A continued answer's earlier tokens reach the model as a part of its prompt. These fields mean the
# same then, or are adjusted. Any other, even one of a later vLLM, must have its default.
_MOVABLE_FIELDS = frozenset(
    """temperature top_p top_k min_p repetition_penalty logit_bias allowed_token_ids watermarking
    seed stop stop_token_ids ignore_eos max_tokens min_tokens include_stop_str_in_output detokenize
    skip_special_tokens spaces_between_special_tokens output_kind stream_interval skip_clone
    output_text_buffer_length flat_logprobs extra_args""".split()  # noqa: SIM905
)


class Wish(msgspec.Struct, forbid_unknown_fields=True):
    """With no field set, it asks only for notes, so that the request can go on elsewhere.

    Attributes:
        offer: Don't run the request, but open a return of its prompt in this room.
        shown: The answer's tokens that the client has, in the steps in which it got them.
        unshown: The tokens after those, which were sampled but not yet sent.
        cached: The `cached_tokens` of the server where the answer began.
        stored: How many of the prompt's tokens that server added to its prefix cache.
        room: The one that the client was told of, by which an operator aborts the request.
    """

    offer: _Room | None = None
    shown: list[Annotated[list[_Count], msgspec.Meta(min_length=1)]] = []
    unshown: list[_Count] = []
    cached: _Count | None = None
    stored: _Count | None = None
    room: _Room | None = None

    @property
    def answer(self) -> list[int]:
        return [token for step in self.shown for token in step] + self.unshown


def take(transfer: dict[str, Any]) -> tuple[Wish, dict[str, Any]]:
    """A request's wish, and its other `kv_transfer_params`."""
    try:
        wish = msgspec.convert(transfer[KEY], Wish)
    except msgspec.ValidationError as error:
        raise refusal(str(error)) from None
    return wish, {name: value for name, value in transfer.items() if name != KEY}


def refusal(why: str) -> Exception:
    error: Exception = VLLMValidationError(f"kv_transfer_params.{KEY} can't be followed: {why}")
    return error


def is_text(prompt: Any) -> bool:
    return isinstance(prompt, dict) and prompt.get("type") == "token"


def why_unmovable(prompt: Any, params: Any) -> str | None:
    """What would make the rest of the answer differ, if another server went on with it."""
    if not is_text(prompt):
        return "its prompt has media or embeddings"
    if params.seed is not None and params.temperature:
        return "it samples with a seed"
    if (params.extra_args or {}).keys() - {"kv_transfer_params"}:
        return "it has extra arguments"
    given = (name for name, default in _defaults().items() if getattr(params, name) != default)
    return next((f"it sets {name}" for name in given), None)


def with_answer(prompt: dict[str, Any], answer: list[int]) -> dict[str, Any]:
    """vLLM checks these tokens as it does any prompt's."""
    if not answer:
        return prompt
    return {**prompt, "prompt_token_ids": [*map(int, prompt["prompt_token_ids"]), *answer]}


def with_transfer(params: Any, transfer: dict[str, Any] | None, answered: int = 0) -> Any:
    """A copy of the sampling parameters, for what is left after so many tokens."""
    params = copy.copy(params)
    params.extra_args = {**params.extra_args, "kv_transfer_params": transfer or None}
    if answered and params.max_tokens is not None:
        if params.max_tokens <= answered:
            raise refusal(f"its answer has {answered} tokens, and max_tokens allows no more")
        params.max_tokens -= answered
    params.min_tokens = max(0, params.min_tokens - answered)
    return params


@functools.cache
def _defaults() -> dict[str, Any]:
    plain, names = SamplingParams(), set(SamplingParams.__struct_fields__) - _MOVABLE_FIELDS
    return {name: getattr(plain, name) for name in sorted(names) if not name.startswith("_")}
