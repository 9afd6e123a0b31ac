"""The override's addresses and ports, with tcp in MoRI's place. No device is involved."""

from tests.deploy import files
from tests.deploy.launch import run_suite
from tests.deploy.standin.compose import Compose
from tests.deploy.standin.network import Network


def test_a_bridged_gateway_reaches_workers_on_the_hosts_network(tmp_path):
    with Network(2) as network:
        services = files.compose_services(
            files.RDMA,
            ROCM_IMAGE="unused:1",
            RENDER_GID="110",
            RDMA_ADDRESS=network.host_address,
            KVBUS_TRANSPORTS="tcp",
            KVBUS_API_KEY="a-key",
            KVBUS_OPERATOR_PASSWORD="another",
            GATEWAY_PORT="18000",
            METRICS_PORT="19400",
            NATS_PORT="14222",
        )
        del services["grafana"], services["prometheus"]
        Compose(services, network, tmp_path).up()
        run_suite(
            ["serving"],
            gateway="http://127.0.0.1:18000",
            nats="nats://operator:another@127.0.0.1:14222",
            api_key="a-key",
            paths="tcp/shm",  # aux takes shared memory, whatever carries the pages
        )
