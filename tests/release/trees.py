"""The source trees of released commits, and Python processes that run one tree's code."""

import fcntl
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

# Add each release here. Its surface must then be in surface.txt, and its ranks must pair with ours.
RELEASED = ("1d99abd",)

HERE = Path(__file__).resolve().parent
TODAY = HERE.parents[1]


def released(commit):
    """That commit's tree. It is unpacked and built once, and shared, so nothing may change it."""
    cache = Path(tempfile.gettempdir(), f"kvbus-releases-{os.getuid()}")
    cache.mkdir(mode=0o700, exist_ok=True)
    assert cache.lstat().st_uid == os.getuid(), f"{cache} belongs to another user"
    tree = cache / f"{_full_id(commit)}-{sys.implementation.cache_tag}"
    with open(cache / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # pytest's other workers wait for the first
        if not (tree / ".complete").exists():
            shutil.rmtree(tree, ignore_errors=True)
            tree.mkdir()
            _unpack(commit, tree)
            (tree / ".complete").touch()
    return tree


def python_in(tree, script, *arguments):
    """Arguments for `subprocess` that run a script of this folder with that tree's kvbus."""
    environment = {name: text for name, text in os.environ.items() if not name.startswith("KVBUS_")}
    environment["PYTHONPATH"] = f"{tree}{os.pathsep}{tree / 'tests/support/plugins'}"
    command = [sys.executable, HERE / script, *arguments]
    return {"args": command, "cwd": tree, "env": environment, "text": True}


def _full_id(commit):
    found = _git("rev-parse", "--verify", f"{commit}^{{commit}}")
    assert found.returncode == 0, (
        f"the released commit {commit} is not in this checkout; a shallow clone needs "
        f"`git fetch --unshallow` ({found.stderr.decode().strip()})"
    )
    return found.stdout.decode().strip()


def _unpack(commit, tree):
    archive = _git("archive", commit)
    archive.check_returncode()
    subprocess.run(["tar", "-x", "-C", tree], input=archive.stdout, check=True)
    # Without setuptools or a compiler, the release uses its NumPy loop, as it would for a user.
    build = [sys.executable, "setup.py", "build_ext", "--inplace"]
    subprocess.run(build, cwd=tree, capture_output=True, check=False)


def _git(*arguments):
    return subprocess.run(["git", "-C", TODAY, *arguments], capture_output=True, check=False)
