"""A job's prompt into tokens, checked against the model."""

from __future__ import annotations

import kvbus
from kvbus.services.serving.jobs import DetokenizeJob, PrefillJob, Refusal, TokenizeJob
from kvbus.services.workers.model import Model

_LONGEST_TOKEN = 32  # characters, as a mean over a prompt


def read(model: Model, job: PrefillJob) -> tuple[list[int], int]:
    """The prompt's tokens, and the most that its answer may have."""
    if isinstance(job.prompt, str):
        tokens = tokenize(model, TokenizeJob(job.prompt, job.messages, not job.history))
    else:
        tokens = _checked(model, job.prompt)
    tokens = [*(job.history or ()), *tokens]
    if not tokens:
        raise kvbus.UsageError("the prompt has no tokens")
    left = model.context_tokens - len(tokens)
    if (job.max_tokens or 1) > left:
        reason = (
            f"the prompt's {len(tokens)} tokens and an answer of {job.max_tokens or 1} "
            f"don't fit in the model's context of {model.context_tokens}"
        )
        raise Refusal(400, "context_length_exceeded", reason)
    return tokens, job.max_tokens or left


def tokenize(model: Model, job: TokenizeJob) -> list[int]:
    _refuse_if_endless(model, len(job.prompt) + sum(len(t.content) + 1 for t in job.messages))
    if job.messages:
        return model.encode_chat(job.messages)
    return model.encode(job.prompt, continues=not job.add_special_tokens)


def detokenize(model: Model, job: DetokenizeJob) -> str:
    return model.decode(_checked(model, job.tokens))


def _checked(model: Model, tokens: list[int]) -> list[int]:
    _refuse_if_endless(model, len(tokens))
    if tokens and not 0 <= min(tokens) <= max(tokens) < model.vocabulary:
        raise kvbus.UsageError(f"token ids must be from 0 to {model.vocabulary - 1}")
    return tokens


def _refuse_if_endless(model: Model, length: int) -> None:
    if length > _LONGEST_TOKEN * model.context_tokens:  # too slow to even tokenize
        reason = f"the prompt is far over the model's context of {model.context_tokens}"
        raise Refusal(400, "context_length_exceeded", reason)
