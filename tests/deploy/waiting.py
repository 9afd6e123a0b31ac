import time

PATIENCE_S = 90.0


def eventually(check, pause_s=0.1, patience_s=PATIENCE_S):
    """Repeat `check` until none of its assertions fails, and return its result."""
    deadline = time.monotonic() + patience_s
    while True:
        try:
            return check()
        except (AssertionError, OSError):
            if time.monotonic() > deadline:
                raise
        time.sleep(pause_s)
