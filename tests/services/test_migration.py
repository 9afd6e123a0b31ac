"""Running requests that change their decode, and workers that change their role."""

import signal

import openai
import pytest

from kvbus import control
from tests.support.command import kvbus as run
from tests.support.completions import GO, HOLD, complete
from tests.support.host import PATIENCE_S, until

PROMPT = "".join(f"{n} é€ " for n in range(40))  # a character may span several tokens
STOPS = ["1 é€ 2 é€ 3 é€ 5", "39 é€"]  # the first begins to match, so text is held back
ANSWER = PROMPT[: PROMPT.index(STOPS[1])]


class Stream:
    """An answer that has begun on d0, which then waits."""

    def __init__(self, site, characters=1, **options):
        # Slow enough that it is held long before its end, even on a busy machine.
        site.send("d0", control.SlowDown(0.02))
        usage = {"include_usage": True}
        self._chunks = complete(
            site.client(), PROMPT, stream=True, stop=STOPS, stream_options=usage, **options
        )
        self.seen = []
        while len(self.text) < characters:
            self.seen.append(next(self._chunks))
        site.send("d0", HOLD)
        assert site.load("d0", "requests")["running"] == 1

    @property
    def text(self):
        return "".join(choice.text for chunk in self.seen for choice in chunk.choices)

    def check_the_rest(self):
        self.seen += self._chunks
        assert self.text == ANSWER
        assert len({chunk.id for chunk in self.seen}) == 1
        assert self.seen[-1].usage.completion_tokens == len((ANSWER + STOPS[1]).encode())
        assert self.seen[-1].usage.prompt_tokens == len(PROMPT.encode())


@pytest.fixture
def pair(site):
    return site.start("p0", "d0")


def reuses(site, kind, outcome="ok"):
    return site.gateway.scrape()("kvbus_gateway_reuses_total", kind=kind, outcome=outcome)


def steps(site, *names):
    return sum(site.load(name, "model")["computed_tokens"] for name in names)


def test_a_drain_moves_streams_and_whole_answers_and_nothing_is_computed_twice(pair, threads):
    stream = Stream(pair, 3)
    whole = threads.submit(complete, pair.client(), "w" * 40)
    until(lambda: pair.load("d0", "traffic")["success"] == 2)
    pair.add("d1", page_size=5, transports="tcp")
    pair.send("d1", HOLD)
    assert "drained" in run("ctl", "d0", "drain", "migrate=true", env=pair.env)
    pair.add("d2", page_size=64)
    pair.send("d1", control.Drain(migrate=True))
    stream.check_the_rest()
    assert whole.result() == "w" * 40
    assert steps(pair, "p0") == len(PROMPT.encode()) + 40
    assert steps(pair, "d0", "d1", "d2") == stream.seen[-1].usage.completion_tokens - 1 + 40
    assert (reuses(pair, "migration"), reuses(pair, "resume")) == (4, 0)
    assert pair.load("d2", "traffic")["success"] == 0
    pair.wait_until_idle("d0", "d1", "d2")
    assert "migration: succeeded" in run("why", stream.seen[0].id, env=pair.env)


@pytest.mark.long
def test_sigterm_moves_them_too_even_from_the_only_worker_of_their_session(pair):
    pair.send("d0", control.OpenSession("s"))
    stream = Stream(pair, extra_body={"session_params": {"id": "s"}})
    pair.add("d1")
    pair.workers["d0"].process.terminate()
    stream.check_the_rest()
    assert pair.workers["d0"].process.wait(PATIENCE_S) == 0
    assert (reuses(pair, "migration"), reuses(pair, "resume")) == (1, 0)


@pytest.mark.long
def test_a_request_that_can_not_move_goes_on_where_it_was(pair):
    stream = Stream(pair)
    draining = pair.control.submit("d0", control.Drain(migrate=True), 3)
    until(lambda: reuses(pair, "migration", "failed"), "a try with no other decode")
    assert "1 requests are still running" in draining.result().message

    pair.add("d1", pool_tokens=16)
    pair.add("d2", failure_probability=1)
    pair.send("d0", control.SlowDown(0.005))
    pair.send("d0", control.Drain(migrate=True))
    stream.check_the_rest()
    assert pair.load("d2", "reuse")["migration received"]["failed"] > 0
    assert steps(pair, "d0") == stream.seen[-1].usage.completion_tokens - 1


def test_a_killed_decodes_streams_are_resumed_from_their_tokens(pair):
    stream = Stream(pair, ANSWER.index("1 é€"))
    pair.add("d1")
    pair.workers["d0"].process.kill()
    stream.check_the_rest()
    assert reuses(pair, "resume") == 1


@pytest.mark.long
def test_a_resumed_request_is_still_aborted_by_its_id(pair):
    stream = Stream(pair)
    pair.add("d1")
    pair.send("d1", HOLD)
    pair.workers["d0"].process.kill()
    until(lambda: reuses(pair, "resume"))
    pair.send("d1", control.Abort(int(stream.seen[0].id.removeprefix("cmpl-"))))
    with pytest.raises(openai.APIError, match="an operator aborted"):
        stream.check_the_rest()


@pytest.mark.long
def test_an_answer_that_has_outgrown_the_pools_starts_again(site, threads):
    site.start("p0", "d0", pool_tokens=208)
    site.send("d0", control.SlowDown(0.02))
    whole = threads.submit(complete, site.client(), "w" * 200)
    until(lambda: steps(site, "d0") > 16)
    site.send("d0", HOLD)
    site.add("d1", pool_tokens=208)
    site.workers["d0"].process.kill()
    assert whole.result() == "w" * 200


@pytest.mark.long
def test_a_source_that_dies_beside_a_frozen_target_is_noticed_at_once(site):
    site.start(
        "p0", "d0", gateway={"worker_timeout": 10 * PATIENCE_S}, peer_timeout=10 * PATIENCE_S
    )
    stream = Stream(site)
    site.add("d1")
    site.workers["d1"].process.send_signal(signal.SIGSTOP)
    site.control.submit("d0", control.Drain(migrate=True))
    site.open_room("d0")
    site.add("d2")
    site.workers["d0"].process.kill()
    stream.check_the_rest()


@pytest.mark.long
def test_a_decode_that_was_full_at_first_may_take_the_request_later(site):
    site.start("p0", "d1", max_requests=1)
    site.send("d1", HOLD)
    with complete(site.client(), PROMPT, stream=True):
        site.add("d0")
        site.wait_until_idle("p0")
        stream = Stream(site)
        assert site.gateway.scrape()("kvbus_gateway_server_attempts_total", outcome="full") == 1
    site.send("d1", GO)
    site.send("d0", control.Drain(migrate=True))
    stream.check_the_rest()


@pytest.mark.long
def test_no_answer_comes_from_two_versions_of_the_weights(pair, threads):
    stream = Stream(pair)
    whole = threads.submit(complete, pair.client(), "w" * 40)
    until(lambda: pair.load("d0", "traffic")["success"] == 2)
    pair.add("p1", "d1", weights_version="2")
    pair.workers["d0"].process.kill()
    with pytest.raises(openai.APIError, match="lost decode 'd0'"):
        stream.check_the_rest()
    assert whole.result() == "w" * 40  # its client had seen nothing, so it began again
    assert (steps(pair, "p1"), reuses(pair, "resume", "failed")) == (40, 1)


@pytest.mark.long
def test_workers_swap_roles_under_a_running_request(pair):
    stream, client = Stream(pair), pair.client()
    assert "it now serves as prefill" in run("ctl", "d0", "set-role", "role=prefill", env=pair.env)
    until(lambda: "no decode server" in pair.gateway.get("/readyz")[1])
    pair.send("p0", control.SetRole("decode"))
    pair.send("d0", GO)
    stream.check_the_rest()
    assert complete(client) == "hello"
    assert pair.workers["d0"].scrape()("kvbus_transfers_total", role="prefill") == 1
    flushed = pair.control.send_all(control.Flush(), PATIENCE_S, role="decode")
    assert (flushed.ok, [reply.instance for reply in flushed.replies]) == (True, ["p0"])

    for role in ["both", "prefill", "decode"] * 3 + ["both"]:
        pair.send("p0", control.SetRole(role))
    pair.workers["d0"].process.terminate()
    pair.workers["d0"].process.wait(PATIENCE_S)
    assert complete(client) == "hello"
    assert pair.control.send_all(control.Flush(), PATIENCE_S).ok
