"""Runs the integration suite against a stack."""

import os
import sys
from pathlib import Path

from tests.deploy.files import output_of

SUITE = Path(__file__).parent / "suite"
WITHOUT_MONITORING = ("serving", "counters", "operating")


def run_suite(parts, **endpoints):
    variables = {f"STACK_{name.upper()}": value for name, value in endpoints.items()}
    files = [SUITE / f"test_{part}.py" for part in parts]
    pytest = sys.executable, "-m", "pytest", "-p", "pytest_timeout", "--exitfirst", "--tb=short"
    variables["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # the others only cost time
    print(output_of(*pytest, "--durations=5", *files, env=os.environ | variables))
