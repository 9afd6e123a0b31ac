"""`python -m tests.fuzz FIRST_SEED SEEDS`"""

import sys
import tempfile

from tests.fuzz import builds, messages

first, count = map(int, sys.argv[1:])
with tempfile.TemporaryDirectory() as folder:
    library = builds.build(folder, builds.SANITIZE)
    for seed in range(first, first + count):
        rejected = messages.fuzz(seed)
        code = f"loop.fuzz(native, {seed}, 100); framing.fuzz({seed}, 100)"
        if (result := builds.run_sanitized(library, code)).returncode:
            sys.exit(f"seed {seed}: {result.stderr}")
        print(f"seed {seed}: passed, with {rejected} messages rejected", flush=True)
