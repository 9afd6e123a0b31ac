import re

from tests.deploy.launch import WITHOUT_MONITORING, run_suite
from tests.support.command import Command


def test_the_suite_passes_against_kvbus_up():
    sizes = "--model=synthetic", "--prefill=2", "--decode=2", "--metrics-interval=0.2"
    ports = "--http-port=0", "--metrics-port=0", "--nats-port=0"
    variables = {"KVBUS_API_KEY": "a-key", "KVBUS_LOG_LEVEL": "warning"}
    with Command("up", *sizes, *ports, env=variables, stderr=None) as up:
        urls = {}
        while not (line := up.stdout.readline()).startswith("Ready"):
            assert line, "kvbus up ended"
            urls.update(re.findall(r"^(\w+) +(\w+://[\d.:]+)", line))
        run_suite(
            WITHOUT_MONITORING,
            gateway=urls["gateway"],
            metrics=urls["metrics"],
            nats=urls["bus"],
            api_key="a-key",
            paths="shm/shm",
        )
        up.terminate()
        up.wait(60)
