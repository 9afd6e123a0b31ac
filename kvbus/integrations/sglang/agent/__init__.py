"""SGLang's server agent. See docs/sglang.md.

In the process that serves HTTP, `front_end` starts a `ServerAgent` around `server.SGLangServer`,
which turns each command into a call of SGLang's tokenizer manager. In each scheduler process,
`rank` adds what that manager can't do: to follow the weights' version, to fetch weights from the
data plane, and to answer for every rank and not just the first. `calls` joins the two.
"""

from __future__ import annotations

import sys
from functools import partial


def install() -> None:
    """Hook the agent into this process, whichever of SGLang's it is.

    The imports are here so that `needs` can be loaded, and checked, before them.
    """
    from sglang.srt.managers.scheduler import Scheduler

    from kvbus.integrations.sglang.agent import front_end, rank
    from kvbus.integrations.sglang.hooks import after

    after(Scheduler, "init_request_dispatcher", rank.attach)
    if http_server := sys.modules.get("sglang.srt.entrypoints.http_server"):
        after(http_server, "set_global_state", partial(front_end.attach, http_server.app))
