"""A fleet that is halfway through an upgrade: released and today's workers, gateways and `ctl`."""

import json
import subprocess

import numpy as np
import pytest

from kvbus import control
from tests.release import trees
from tests.support.completions import complete
from tests.support.host import PATIENCE_S

pytestmark = [pytest.mark.long, pytest.mark.parametrize("commit", trees.RELEASED)]


@pytest.fixture
def mixed(site, commit, monkeypatch):
    """The gateway, p0 and d0 are the release's. p1 and d1 are today's."""
    with monkeypatch.context() as patch:
        patch.chdir(trees.released(commit))  # `python -m kvbus` looks there first
        site.start("p0", "d0")
    site.add("p1", "d1")
    return site


def released_ctl(site, commit, *words):
    process = trees.python_in(trees.released(commit), "unused")
    process["args"][1:] = ["-m", "kvbus", "ctl", *words, "--json"]
    process["env"] |= site.env
    return json.loads(subprocess.run(**process, capture_output=True, check=False).stdout)


def test_either_client_commands_either_worker_behind_either_gateway(mixed, commit, tmp_path):
    clients = [mixed.client()]
    mixed.gateway = mixed.serve("gateway").wait_until_ready()
    clients.append(mixed.client())

    def all_serve():
        return all(complete(client) == "hello" for client in clients for _ in range(4))

    assert all_serve()
    np.save(tmp_path / "embedding.npy", np.ones((257, 32), np.float32))
    result = mixed.control.send_all(control.UpdateWeights(str(tmp_path)), PATIENCE_S)
    assert result.ok, result.message
    [checked] = {str(mixed.send(name, control.CheckWeights())) for name in mixed.workers}
    assert ("'version': '1'" in checked, all_serve()) == (True, True)

    tensors = {"shift": control.Tensor.of(np.array([1]))}
    lora = control.LoadLora("next", tensors=tensors, config={"lora_alpha": 1})
    result = mixed.control.send_all(lora, PATIENCE_S)
    assert "prefill 'p0', decode 'd0': there is no handler for 'load-lora'" in result.message
    assert (mixed.load("p1", "loras"), mixed.load("d1", "loras")) == ({}, {})

    assert released_ctl(mixed, commit, "d1", "drain")["ok"]
    assert (mixed.workers["d1"].get("/readyz")[0], all_serve()) == (503, True)
    updated = released_ctl(mixed, commit, "d1", "update-weights", f"folder={tmp_path}")
    assert (updated["ok"], mixed.load("d1", "server")["weights_version"]) == (True, "2")
    assert released_ctl(mixed, commit, "d1", "resume")["ok"]
    assert mixed.workers["d1"].get("/readyz")[0] == 200
