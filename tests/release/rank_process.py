"""Ranks of whichever kvbus is on the path, called by lines of JSON: `rank_process.py RELEASE`.

The driver and the expected bytes come from the released tree, on both sides of a pairing. They use
only the public API, so they run on today's code too, whatever becomes of today's helpers.
"""

import importlib.util
import json
import os
import sys
from importlib.metadata import entry_points
from pathlib import Path


def released_helper(name):
    path = Path(sys.argv[1], "tests", "support", f"{name}.py")
    spec = importlib.util.spec_from_file_location(f"tests.support.{name}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


# The test engine is built on internals, so each side has the one from its own tree.
engine = sys.modules[entry_points(group="kvbus.transports")["direct"].load().__module__]
sys.modules["tests.support.direct"] = engine
released_helper("oracle")


class Ranks(released_helper("host").Host):
    def code_files(self):
        """The file of every module of kvbus that this process has loaded, and of the engine."""
        ours = [module for name, module in sys.modules.items() if name.split(".")[0] == "kvbus"]
        return [module.__file__ for module in (*ours, engine)]

    def peers(self):
        return self.health().peers

    def engine_writes(self):
        """The size of each write since the last call."""
        sizes, engine.written[:] = engine.written[:], []
        return sizes

    def corrupt_next_engine_write(self):
        def flipped(fd, data, offset):
            os.pwrite = pwrite
            return pwrite(fd, bytes([data[0] ^ 1]) + data[1:], offset)

        pwrite, os.pwrite = os.pwrite, flipped


if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # so that a stray print can't corrupt an answer
    ranks = Ranks()
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        try:
            answer = {"value": getattr(ranks, method)(*arguments)}
        except Exception as error:
            answer = {"error": f"{type(error).__name__}: {error}"}
        print(json.dumps(answer), file=answers, flush=True)
    ranks.close()
