"""The synthetic model reads its answer from the KV, and gets the first token from aux."""

import os
from functools import partial

import openai
import pytest

from kvbus import control
from tests.deploy.suite.stack import MODEL
from tests.deploy.waiting import eventually


def test_it_lists_its_model(stack):
    assert [model.id for model in stack.openai.models.list()] == [MODEL]


def test_a_prompt_of_several_chunks_comes_back_whole(stack):
    prompt = os.urandom(300).hex()
    completion = stack.complete(prompt, max_tokens=1000)
    assert (completion.choices[0].text, completion.choices[0].finish_reason) == (prompt, "stop")
    assert completion.usage.prompt_tokens == len(prompt)


def test_a_chat_is_streamed(stack):
    messages = [{"role": "user", "content": "Grüße aus dem Cache"}]
    chunks = stack.openai.chat.completions.create(model=MODEL, messages=messages, stream=True)
    pieces = [chunk.choices[0].delta.content or "" for chunk in chunks]
    assert "".join(pieces) == messages[0]["content"]
    assert len(pieces) > 1


def test_bad_requests_are_told_why(stack):
    with pytest.raises(openai.AuthenticationError, match="API key"):
        stack.openai.with_options(api_key="wrong").models.list()
    with pytest.raises(openai.NotFoundError, match="no model 'absent'"):
        stack.openai.completions.create(model="absent", prompt="x")
    with pytest.raises(openai.BadRequestError, match="context"):
        stack.complete("x", max_tokens=1 << 20)


def test_every_pair_serves_and_aux_is_shared_wherever_memory_is(stack):
    def paired_with_every_decode(prefill):
        try:
            answers = [stack.complete("paired").choices[0].text for _ in stack.names["decode"]]
        except openai.InternalServerError as error:  # it has yet to hear that a worker resumed
            if error.code != "unavailable":
                raise
            raise AssertionError(error) from None
        if set(answers) != {"paired"}:
            pytest.fail(f"the answers were {answers}")
        assert len(stack.send(prefill, control.Loads())["peers"]) == len(stack.names["decode"])

    # Left alone, the gateway's two rotations stay in step, and never try the other pairs.
    for prefill in stack.names["prefill"]:
        with stack.drained(set(stack.names["prefill"]) - {prefill}):
            eventually(partial(paired_with_every_decode, prefill))

    links = [link for load in stack.loads().values() for link in load["peers"]]
    assert {link["transport"] for link in links} == stack.transports
    for link in links:
        assert link["aux_path"] == ("shm" if link["transport"] == "shm" else "status")
