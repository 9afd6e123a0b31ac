"""The override's addresses and ports, with tcp in MoRI's place and no device.

It takes the host's network, so it runs only in podman's own namespace.
"""

from tests.deploy import files
from tests.deploy.containers.project import Project
from tests.deploy.launch import run_suite

ADDRESS = "10.77.0.1"
WITHOUT_DEVICES = """
services:
  prefill-0: {devices: !reset [], ulimits: !reset {}}
  prefill-1: {devices: !reset [], ulimits: !reset {}}
  decode-0: {devices: !reset [], ulimits: !reset {}}
  decode-1: {devices: !reset [], ulimits: !reset {}}
"""


def test_a_bridged_gateway_reaches_workers_on_the_hosts_network(tmp_path):
    files.output_of("ip", "address", "add", f"{ADDRESS}/32", "dev", "lo")
    (plain := tmp_path / "plain.yml").write_text(WITHOUT_DEVICES)
    variables = {"ROCM_IMAGE": "unused:1", "RENDER_GID": "110", "RDMA_ADDRESS": ADDRESS}
    project = Project(files.RDMA[1], plain, KVBUS_TRANSPORTS="tcp", NATS_PORT="14222", **variables)
    with project.up("gateway"):
        # Aux takes shared memory, whatever carries the pages.
        run_suite(["serving"], **project.endpoints("gateway", "nats"), paths="tcp/shm")
