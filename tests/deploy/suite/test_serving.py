"""The synthetic model reads its answer from the KV, and gets the first token from aux."""

import itertools
import os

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
    def answer():
        try:
            return stack.complete("paired").choices[0].text
        except openai.InternalServerError as error:
            # The gateway may have yet to hear that a worker resumed.
            if error.code != "unavailable":
                raise
            raise AssertionError(error) from None

    paths = set()
    for prefill, decode in itertools.product(stack.names["prefill"], stack.names["decode"]):
        with stack.drained(set(stack.everyone) - {prefill, decode}):
            assert eventually(answer) == "paired"
        links = stack.send(decode, control.Loads())["peers"]
        (link,) = (link for link in links if link["peer"] == f"prefill {prefill!r}")
        paths.add(f"{link['transport']}/{link['aux_path']}")
    assert paths == stack.paths
