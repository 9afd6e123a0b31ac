"""Later turns and further samples on the workers. The synthetic model checks each byte it loads."""

import signal

import numpy as np
import openai
import pytest

from kvbus import control
from tests.support.completions import GO, HOLD, complete
from tests.support.host import PATIENCE_S, until

PAGE = 16
long = pytest.mark.long


class Chat:
    """A conversation. The synthetic model's answer is the start of its prompt."""

    def __init__(self, site, opening="a", **options):
        self.client, self.options = site.client(), {"model": "synthetic", **options}
        self.messages, self.opening = [], opening
        self.before = 0  # the last turn's prompt and answer, in tokens

    def turn(self, **options):
        """Gives how many of the last turn's tokens were computed again."""
        self.messages.append({"role": "user", "content": f"{self.opening}{len(self.messages):>30}"})
        asked = {"messages": self.messages, "max_tokens": 25, **self.options, **options}
        answer = self.client.chat.completions.create(**asked)
        self.messages.append({"role": "assistant", "content": answer.choices[0].message.content})
        self.usage, before, self.before = answer.usage, self.before, answer.usage.total_tokens
        return before - self.usage.prompt_tokens_details.cached_tokens


class Text:
    """The same as a completion, where no separator comes between a prompt and its answer."""

    def __init__(self, site, opening="a"):
        self.client, self.text, self.before = site.client(), opening, 0

    def turn(self, **options):
        self.text += f"<{len(self.text):>50}>"
        asked = {"model": "synthetic", "prompt": self.text, "max_tokens": 40, **options}
        answer = self.client.completions.create(**asked)
        assert answer.choices[0].text == self.text[:40]
        self.text += answer.choices[0].text
        self.usage, before, self.before = answer.usage, self.before, answer.usage.total_tokens
        return before - self.usage.prompt_tokens_details.cached_tokens


def computed(site, *names):
    return sum(site.load(name, "model")["computed_tokens"] for name in names)


def test_over_ten_turns_all_but_a_page_is_reused_and_only_new_tokens_go_back(site):
    site.start("p0", "p1", "d0")
    site.add("d1", page_size=4)
    shared = "one system prompt for all of them " * 3
    talks, new = [Text(site, shared + name) for name in "abc"], 0
    for _ in range(10):
        for talk in talks:
            assert talk.turn() <= PAGE
            new += talk.usage.prompt_tokens - talk.usage.prompt_tokens_details.cached_tokens
    assert computed(site, "p0", "p1") == new  # so cached_tokens told the truth

    token_bytes, total = 4 * 2 * 2 * 16 * 4, sum(talk.before for talk in talks)
    assert sum(site.load(d, "traffic")["bytes"] for d in ("d0", "d1")) < total * token_bytes * 1.5
    assert site.gateway.scrape()("kvbus_gateway_reuses_total", kind="turn", outcome="ok") == 27
    assert sum(site.load(p, "traffic")["success"] for p in ("p0", "p1")) == 30


@long
def test_a_chat_is_found_too_and_a_lost_or_frozen_holder_costs_only_the_recompute(site):
    site.start("p0", "d0")
    chat = Chat(site)
    chat.turn()
    site.send("p0", control.Flush())
    assert chat.turn() < 25 + PAGE  # its answer follows a separator, and so does not match
    assert site.load("p0", "reuse")["return received"]["tokens"] == PAGE

    talk = Text(site)
    for holder, successor, number in (("d0", "d1", signal.SIGKILL), ("d1", "d2", signal.SIGSTOP)):
        talk.turn()
        site.add(successor)
        site.send("p0", control.Flush())
        site.workers[holder].process.send_signal(number)
        talk.turn()
        assert talk.usage.prompt_tokens_details.cached_tokens == 0
    assert site.gateway.scrape()("kvbus_gateway_retries_total") <= 1  # none for the frozen one
    site.workers["d1"].process.kill()


@long
def test_another_salt_lora_or_weights_version_never_matches(site):
    site.start("p0", "d0")
    tensors = {"shift": control.Tensor.of(np.array([0]))}  # so that even its KV is equal
    assert site.control.send_all(control.LoadLora("a", tensors=tensors, config={"r": 1})).ok

    def cached(**options):
        (talk := Text(site, "x" * 64)).turn()
        talk.turn(**options)
        return talk.usage.prompt_tokens_details.cached_tokens

    assert cached(temperature=0) == 144
    assert (cached(model="a"), cached(extra_body={"cache_salt": "s"})) == (0, 0)
    assert cached(extra_body={"cache_salt": "s"}) == 192  # its own, from the line above

    (talk := Text(site, "y" * 64)).turn()
    assert site.control.send_all(control.Set(weights_version="2"), PATIENCE_S).ok
    assert talk.turn() == 156


@long
def test_held_pages_expire_and_yield_and_a_session_pins_its_holder(site):
    site.start("p0", "d0", "d1", pool_tokens=512, cache_lease=0.05)
    site.send("d1", control.OpenSession("s"))
    client, session = site.client(), {"extra_body": {"session_params": {"id": "s"}}}

    def turn():
        usage = client.completions.create(model="synthetic", prompt="z" * 40, **session).usage
        return usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens

    assert turn() == (40, 0)
    until(lambda: not site.load("p0", "cache")["held_pages"], "prefill's lease to end")
    assert [turn(), turn()] == [(96, 48), (152, 96)]
    assert computed(site, "d0") == 0

    site.send("d0", control.Drain())
    assert complete(client, "w" * 512) == "w" * 512  # it needs every page
    assert turn() == (208, 0)


@long
def test_an_offer_that_prefill_refuses_is_withdrawn_and_held_pages_are_bounded(site, threads):
    site.start("d0", "p0", cache_tokens=64, max_requests=1, peer_timeout=10 * PATIENCE_S)
    (talk := Text(site)).turn()
    assert site.load("d0", "cache")["held_pages"] == 64 // PAGE
    site.send("p0", HOLD)
    other = threads.submit(complete, site.client())
    site.open_room("p0")
    with pytest.raises(openai.RateLimitError):
        talk.turn()
    until(lambda: site.load("d0", "reuse").get("return sent", {}).get("aborted"), "a withdrawal")
    site.send("p0", GO)
    assert other.result() == "hello"


@long
def test_samples_survive_a_decode_that_fails_its_rooms(site):
    site.start("p0", "d0")
    site.add("d1", failure_probability=1)
    for number in range(6):
        prompt = f"{number} " * 20
        answer = site.client().completions.create(
            model="synthetic", prompt=prompt, n=3, max_tokens=99
        )
        assert [choice.text for choice in answer.choices] == [prompt] * 3
    assert computed(site, "p0") == 6 * 40
    assert site.load("d1", "traffic")["failed"] > 0


def test_samples_share_one_prefill(site):
    site.start("p0", "d0", "d1")
    prompt = "p" * 100
    answer = site.client().completions.create(model="synthetic", prompt=prompt, n=5, max_tokens=99)
    assert [choice.text for choice in answer.choices] == [prompt[:99]] * 5
    site.wait_until_idle("p0")
    assert computed(site, "p0") == 100
    assert site.load("p0", "reuse")["claim sent"]["success"] == 4


@long
@pytest.mark.parametrize("how", ["killed", "full"])
def test_a_retry_on_another_decode_costs_no_second_prefill(site, threads, how):
    site.start("p0", "d0", max_requests=1 + (how == "killed"), chunk_tokens=16)
    if how == "killed":
        site.send("p0", HOLD)
        waiting = threads.submit(complete, site.client(), "q" * 100)
        room = site.open_room("d0")
        site.add("d1")
        site.workers["d0"].process.kill()
        assert site.open_room("d1") == room
        site.send("p0", GO)
        assert waiting.result() == "q" * 100
        assert "claim 1: succeeded" in site.control.why(room).verdict
    else:
        site.send("d0", HOLD)
        with complete(site.client(), "q" * 50, stream=True):
            site.add("d1")
            assert complete(site.client(), "q" * 50 + "r") == "q" * 50 + "r"
            assert site.gateway.scrape()("kvbus_gateway_server_attempts_total", outcome="full") == 1
    site.wait_until_idle("p0")
    assert len(site.workers["p0"].logged("prefill: ")) == (1 if how == "killed" else 2)
