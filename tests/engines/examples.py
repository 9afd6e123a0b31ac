"""The command lines of the deployment files for real engines, run on the CPU."""

import re
from pathlib import Path

import yaml

from tests.engines import prompts
from tests.engines.fronted import service
from tests.engines.servers import MODEL, Server, running

DEPLOY = Path(__file__).parents[2] / "deploy"
_MODEL_VARIABLE = re.compile(r"\$\{KVBUS_MODEL:-.*\}|\$\(MODEL\)")


def prefill_of_compose(engine):
    text = (DEPLOY / f"compose/{engine}.yml").read_text().replace("!override", "")
    prefill = yaml.safe_load(text)["services"]["prefill-0"]
    return prefill["entrypoint"] + prefill["command"]


def decode_of_kubernetes(engine):
    _, decode = yaml.safe_load_all((DEPLOY / f"kubernetes/{engine}.yaml").read_text())
    [container] = decode["spec"]["template"]["spec"]["containers"]
    return container["command"] + container["args"]


def first_word_through_a_gateway(engine, nats, cpu_flags, cpu_env):
    """One role from each file. They listen on every address, and the gateway is told of neither."""
    bus = {"KVBUS_NATS": nats.url, "KVBUS_CLUSTER": "examples"}
    servers = []
    for read in (prefill_of_compose, decode_of_kubernetes):
        command = [_MODEL_VARIABLE.sub(MODEL, word) for word in read(engine)]
        [port] = re.findall(r"--port=(\d+)", " ".join(command))
        env = {**bus, **cpu_env, "KVBUS_HOST": "auto", "KVBUS_TRANSPORTS": "tcp"}
        servers.append(Server(read.__name__, [*command, *cpu_flags], port, env))
    with running(*servers), running(gateway := service("gateway-examples", [], bus)):
        body = {"model": "smol", "prompt": prompts.SHORT[0], "max_tokens": 1, "temperature": 0}
        return gateway.post("/v1/completions", body).json()["choices"][0]["text"]
