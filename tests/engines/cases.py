"""The end-to-end cases that both engines pass.

An engine subclasses `PairCases`, and gives these fixtures, each of which asks for `real_servers`:

- `pair`: a running `Pair` that prefills in chunks of at most 128 tokens;
- `zeroed_pair`: one that hands over zeros in place of the KV;
- `single`: a plain server, with the same `complete` as a `Pair`.
"""

from abc import ABC, abstractmethod
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.engines import prompts
from tests.engines.servers import RequestFailed, Server, wait_until

NOTICE_DEATH_S = 20  # peer_timeout is 5 s, and each engine's own timeouts are minutes


class Pair(ABC):
    """A prefill server and a decode server, with the part of a router between them."""

    def __init__(self, prefill: Server, decode: Server):
        self.prefill = prefill
        self.decode = decode

    @abstractmethod
    def complete(self, prompt, max_tokens=16):
        """The greedy continuation. Raises RequestFailed."""

    @abstractmethod
    def stalled(self, prompt):
        """A context manager. It gives decode's `Call`, once that waits for KV that isn't coming."""

    @abstractmethod
    def pages_in_use(self):
        """How much of its KV cache each server's requests hold, in any unit: (prefill, decode)."""

    def wait_until_no_pages_are_held(self):
        wait_until(lambda: self.pages_in_use() == (0, 0), "both servers to free all pages")


class PairCases:
    @pytest.mark.parametrize("prompt", prompts.SHORT)
    def test_a_short_prompt_gives_a_single_servers_text(self, pair, single, prompt):
        assert pair.complete(prompt) == single.complete(prompt)

    def test_a_chunked_prompt_gives_a_single_servers_text(self, pair, single):
        assert pair.complete(prompts.story(1)) == single.complete(prompts.story(1))

    def test_concurrent_prompts_give_a_single_servers_texts(self, pair, single):
        batch = [prompts.story(10 + n, sentences=2 + 4 * n) for n in range(6)]
        with ThreadPoolExecutor(len(batch)) as threads:
            texts = list(threads.map(pair.complete, batch))
        assert texts == [single.complete(prompt) for prompt in batch]
        pair.wait_until_no_pages_are_held()

    def test_zeroed_kv_gives_another_text(self, zeroed_pair, single):
        assert zeroed_pair.complete(prompts.story(2)) != single.complete(prompts.story(2))

    def test_an_abort_leaks_no_pages(self, pair, single):
        with pair.stalled(prompts.story(3)) as call:
            call.hang_up()
            with pytest.raises(RequestFailed):
                call.text()
        pair.wait_until_no_pages_are_held()
        assert pair.complete(prompts.story(4)) == single.complete(prompts.story(4))

    def test_a_killed_prefill_fails_its_request_and_serves_again(self, pair, single):
        pair.complete(prompts.story(5, sentences=2))
        try:
            with pair.stalled(prompts.story(6)) as call:
                pair.prefill.kill()
                with pytest.raises(RequestFailed):
                    call.text(timeout=NOTICE_DEATH_S)
        finally:
            pair.prefill.restart()
        assert pair.complete(prompts.story(7)) == single.complete(prompts.story(7))
        pair.wait_until_no_pages_are_held()
