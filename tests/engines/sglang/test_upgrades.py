"""As in a rolling upgrade: the newest SGLang beside the oldest, and beside a released kvbus."""

import pytest

from tests.engines import prompts
from tests.engines.servers import RELEASE, RequestFailed, ends_of, running
from tests.engines.sglang.servers import Pair, Site
from tests.release import trees

OLDEST, NEWEST = ends_of("sglang")
# The released adapters run only in the oldest SGLang.
OLDER = [*trees.RELEASED, *(["today"] if RELEASE == NEWEST else [])]


@pytest.mark.parametrize("kvbus", OLDER)
def test_older_servers_pair_in_both_directions(nats, pair, single, kvbus):
    tree = trees.TODAY if kvbus == "today" else trees.released(kvbus)
    site = Site(nats.url, release=OLDEST, forks=False, PYTHONPATH=str(tree))
    prefill, decode = site.prefill(f"prefill-{kvbus}"), site.decode(f"decode-{kvbus}")
    from_older, to_older = Pair(site, prefill, pair.decode), Pair(site, pair.prefill, decode)
    with running(prefill, decode):
        for number, mixed in enumerate((from_older, to_older)):
            prompt = prompts.story(f"{kvbus} {number}", 18)
            assert mixed.complete(prompt, 8) == single.complete(prompt, 8)
        if kvbus != "today":
            with pytest.raises(RequestFailed, match="its kvbus is too old"):
                from_older.generate_across_a_retraction("Once upon a time", 200)
    pair.wait_until_no_pages_are_held()
