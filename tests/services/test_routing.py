"""Which servers the gateway chooses, by their caches and their load."""

import json
import random
from collections import Counter

import pytest

from tests.support.host import until
from tests.support.served import fetch

pytestmark = pytest.mark.long


def ask(gateway, **body):
    path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    status, text = fetch(gateway.url + path, json.dumps({"model": "toy", **body}).encode())
    assert status == 200, text
    return json.loads(text)["choices"][0]["text"]


def four_of_each(site, start):
    servers = {role: [start(f"{role}{n}", "vllm") for n in range(4)] for role in "pd"}
    gateway = site.serve("gateway").wait_until_ready()
    until(lambda: len(gateway.logged("has joined")) == 8)
    return gateway, servers


def words(seed, count):
    return " ".join(map(str, random.Random(seed).choices(range(10_000), k=count)))


@pytest.mark.parametrize(
    ("clients", "system_words"), [(1, 0), (1, 2000), (24, 0), (24, 2000)], ids=str
)
def test_turns_reach_their_prefix_and_no_server_takes_twice_the_mean(
    site, start, threads, clients, system_words
):
    gateway, servers = four_of_each(site, start)
    system = {"role": "system", "content": words("system", system_words)}
    lengths = random.Random(0).choices(range(2, 14), k=24)

    def converse(users):
        chats = {user: [system] for user in users}
        for turn in range(max(lengths)):
            for user in (user for user in users if turn < lengths[user]):
                chats[user].append({"role": "user", "content": words(f"{user} {turn}", 30)})
                ask(gateway, messages=chats[user], user=f"{user} {turn}")
                chats[user].append({"role": "assistant", "content": words(f"{turn} {user}", 60)})

    list(threads.map(converse, (range(first, 24, clients) for first in range(clients))))
    for of_role in servers.values():
        went = {body["user"]: server for server in of_role for _, body in server.asked}
        later = [(user, turn) for user in range(24) for turn in range(1, lengths[user])]
        kept = sum(went[f"{user} {turn}"] is went[f"{user} {turn - 1}"] for user, turn in later)
        loads = Counter(went.values()).values()
        print(f"{kept / len(later):.0%} kept; the busiest has {4 * max(loads) / len(went):.2f}")
        assert kept >= 0.9 * len(later)
        assert max(loads) <= 2 * len(went) / 4


def test_one_hot_prompt_is_spread_and_another_salt_is_another_prefix(site, start):
    gateway, _ = four_of_each(site, start)
    prompt = words(0, 200)
    assert len({ask(gateway, prompt=prompt, cache_salt=str(n)) for n in range(4)}) == 4
    assert max(Counter(ask(gateway, prompt=prompt) for _ in range(60)).values()) <= 30


def test_few_uncached_tokens_skip_prefill_only_if_asked(site, start):
    prefill, decode = start("p0", "vllm"), start("d0", "vllm")
    plain = site.serve("gateway").wait_until_ready()
    skipping = site.serve("gateway", local_prefill_tokens=64).wait_until_ready()

    def prefills(gateway, **body):
        before = len(prefill.asked)
        ask(gateway, kv_transfer_params={"remote_room": "the client's"}, **body)
        went = len(prefill.asked) > before
        assert bool(decode.asked[-1][1].get("kv_transfer_params")) == went
        return went

    long, tokens = words(0, 400), list(range(1000))
    picture = [{"role": "user", "content": [{"image_url": {"url": "data:,"}}]}]
    assert [prefills(plain, prompt=text) for text in ("short", long, long)] == [True] * 3
    prompts = ["short", long, f"{long} and more", long * 2, tokens, [*tokens, 1], tokens * 2]
    went = [prefills(skipping, prompt=prompt) for prompt in prompts]
    assert went == [False, True, False, True, True, False, True]
    assert prefills(skipping, messages=picture)
    assert skipping.scrape()("kvbus_gateway_skipped_prefills_total") == 3
