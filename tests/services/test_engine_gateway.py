"""The gateway's choice among engines' servers, on stand-ins with real agents.

tests/engines has it in front of the real engines.
"""

import json
import threading

import pytest

from kvbus import control
from tests.support.host import PATIENCE_S, until
from tests.support.served import fetch

pytestmark = pytest.mark.long


def complete(gateway):
    return fetch(f"{gateway.url}/v1/completions", b'{"model": "toy", "prompt": "x"}')


@pytest.mark.parametrize(
    ("prefill", "decode", "listed"),
    [("sglang", "sglang", False), ("vllm", "vllm", True), ("sglang", "vllm", True)],
)
def test_no_request_fails_or_mixes_versions_in_a_rollout(
    site, start, threads, prefill, decode, listed
):
    urls = {
        "prefill_urls": ",".join(start(name, prefill).url for name in ("p0", "p1")),
        "decode_urls": ",".join(start(name, decode).url for name in ("d0", "d1")),
    }
    gateway = site.serve("gateway", engine=prefill, retries=0, **urls if listed else {})
    gateway.wait_until_ready()
    done, seen = threading.Event(), set()

    def user():
        while not done.is_set():
            status, text = complete(gateway)
            seen.add(tuple(json.loads(text)["versions"]) if status == 200 else text)

    users = [threads.submit(user) for _ in range(4)]
    try:
        for version in (None, "1", "2"):
            if version:
                assert site.control.send_all(control.UpdateWeights("new"), PATIENCE_S).ok
            until(lambda version=version: (version, version) in seen)
    finally:
        done.set()
    for each in users:
        each.result()
    assert seen == {(None, None), ("1", "1"), ("2", "2")}


def test_a_vllm_prefill_is_never_paired_with_an_sglang_decode(site, start):
    start("p0", "vllm")
    start("d0", "sglang")
    gateway = site.serve("gateway", engine="vllm")
    until(lambda: "a vLLM prefill can't hand off to an SGLang decode" in complete(gateway)[1])
    start("d1", "vllm")
    assert complete(gateway.wait_until_ready())[0] == 200
