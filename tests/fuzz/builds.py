"""Other builds of the C loop: portable, and under the sanitizers."""

import importlib.util
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

ROOT = Path(__file__).parents[2]
SOURCES = ROOT / "kvbus" / "transport" / "copy"
SANITIZE = ["-O1", "-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]

# It takes the place of the installed build before kvbus is imported.
_UNDER_SANITIZERS = """
import sys
from tests.fuzz import builds
native = sys.modules["kvbus.transport.copy._native"] = builds.load(sys.argv[1])
from kvbus.transport import copy
from tests.fuzz import framing, loop
assert copy.loop is native
"""


def build(folder, flags):
    library = Path(folder) / "_native.so"
    common = ["-shared", "-fPIC", "-pthread", "-Wall", "-Wextra", "-Werror"]
    include = f"-I{sysconfig.get_path('include')}"
    subprocess.run(
        ["gcc", *common, *flags, include, *SOURCES.glob("*.c"), "-o", library], check=True
    )
    return library


def load(library):
    spec = importlib.util.spec_from_file_location("_native", library)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def run_sanitized(library, code):
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    environment = {**os.environ, "LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0"}
    command = [sys.executable, "-c", _UNDER_SANITIZERS + code, library]
    return subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
