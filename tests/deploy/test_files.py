"""What running the services would not show."""

import itertools
import json
import re
import runpy
import shutil
from pathlib import Path

import pytest
import yaml

from kvbus.observability import catalog
from tests.deploy import files

EXACT_TAG = r"[\w/]+:v?\d+\.\d+\.\d+[\w-]*"
ENGINES = ("sglang", "vllm")
RDMA_VARIABLES = {"ROCM_IMAGE": "rocm:1", "RENDER_GID": "110", "RDMA_ADDRESS": "192.0.2.1"}


@pytest.fixture(scope="module")
def services():
    return files.compose_services()


@pytest.fixture(scope="module")
def with_rdma():
    return files.compose_services(files.RDMA, **RDMA_VARIABLES)


@pytest.fixture(scope="module", params=["services", "with_rdma", *ENGINES])
def either(request):
    if request.param in ENGINES:
        return with_engine(request.param)
    return request.getfixturevalue(request.param)


def with_engine(engine):
    return files.compose_services((files.RDMA[0], f"deploy/compose/{engine}.yml"))


def mounted(service):
    binds = [volume for volume in service.get("volumes", ()) if volume["type"] == "bind"]
    return {volume["target"]: Path(volume["source"]) for volume in binds}


def test_every_mounted_file_exists_and_any_user_can_read_it(either):
    sources = [path for service in either.values() for path in mounted(service).values()]
    assert sources
    for source in sources:
        for path in (source, *source.rglob("*")):
            assert path.stat().st_mode & 0o004, path


def test_services_are_pinned_confined_and_on_loopback(either):
    for name, service in either.items():
        assert "build" in service or re.fullmatch(EXACT_TAG, service["image"]), name
        user = files.dockerfile("USER")[-1] if "build" in service else service["user"]
        assert int(user.partition(":")[0]) != 0, name
        assert (service["read_only"], service["cap_drop"]) == (True, ["ALL"]), name
        assert "healthcheck" in service or name in ("operator", "pair-network"), name
        assert {port["host_ip"] for port in service.get("ports", ())} <= {"127.0.0.1"}, name


def test_each_service_has_its_own_login_and_time_to_drain(services):
    users = {"prefill": "rank", "decode": "rank", "gateway": "gateway", "metrics": "metrics"}
    serving = [s for s in services.values() if (s["command"] or [None])[0] == "serve"]
    assert {service["command"][1] for service in serving} == users.keys()
    for service in serving:
        settings = service["environment"]
        assert settings["KVBUS_NATS_USER"] == users[service["command"][1]]
        assert files.seconds(service["stop_grace_period"]) > float(settings["KVBUS_GRACE_PERIOD"])


def test_the_override_equips_every_worker(with_rdma):
    for name in with_rdma["gateway"]["depends_on"]:
        worker = with_rdma[name]
        assert "/dev/infiniband" in [device["source"] for device in worker["devices"]]
        assert worker["ulimits"]["memlock"] == -1
        assert worker["environment"]["KVBUS_TRANSPORTS"].startswith("mori,")


@pytest.mark.parametrize("missing", RDMA_VARIABLES)
def test_the_override_names_a_variable_that_it_lacks(missing):
    with pytest.raises(AssertionError, match=f"{missing} is missing"):
        files.compose_services(files.RDMA, **RDMA_VARIABLES | {missing: ""})


def test_the_dockerfile_gets_the_files_and_arguments_that_it_uses(either):
    arguments = dict(line.split("=") for line in files.dockerfile("ARG"))
    assert re.fullmatch(EXACT_TAG, arguments["BASE"])
    extras = (files.ROOT / "pyproject.toml").read_text()
    for service in either.values():
        given = service.get("build", {}).get("args", {})
        assert given.keys() <= arguments.keys()
        assert all(
            f"\n{name} = [" in extras for name in re.findall(r"\w+", given.get("EXTRAS", ""))
        )
    lines = [line for line in files.dockerfile("COPY") if not line.startswith("--from=")]
    copied = {source for line in lines for source in line.split()[:-1]}
    admitted = re.findall(r"^!(.*)", (files.ROOT / ".dockerignore").read_text(), re.MULTILINE)
    assert copied == set(admitted)
    assert [name for name in copied if not (files.ROOT / name).exists()] == []


def test_grafanas_files_lead_to_the_dashboard_and_to_prometheus(services):
    mounts = mounted(services["grafana"])

    def provisioned(kind):
        return yaml.safe_load(mounts[f"/etc/grafana/provisioning/{kind}/kvbus.yml"].read_text())

    (provider,) = provisioned("dashboards")["providers"]
    home = Path(services["grafana"]["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"])
    assert str(home.parent) == provider["options"]["path"]
    assert (mounts[str(home.parent)] / home.name).is_file()

    (source,) = provisioned("datasources")["datasources"]
    assert source["url"] == f"http://prometheus:{services['prometheus']['ports'][0]['target']}"
    scraping = yaml.safe_load((files.DEPLOY / "prometheus/prometheus.yml").read_text())
    assert source["jsonData"]["timeInterval"] == scraping["global"]["scrape_interval"]
    graphs = [panel for panel in files.dashboard()["panels"] if panel["type"] != "row"]
    assert {panel["datasource"]["uid"] for panel in graphs} == {source["uid"]}


def test_the_dashboard_is_what_grafanas_sdk_builds():
    built = runpy.run_path(files.DEPLOY / "grafana/dashboard.py")["build"]()
    assert json.loads(built) == files.dashboard(), "run python deploy/grafana/dashboard.py"


@pytest.mark.parametrize("engine", ENGINES)
def test_an_engines_override_replaces_the_workers_by_one_pair_on_gpus(engine):
    services = with_engine(engine)
    started = {name for name, service in services.items() if "profiles" not in service}
    pair = {name for name in started if name.startswith(("prefill", "decode"))}
    assert pair == services["gateway"]["depends_on"].keys() == {"prefill-0", "decode-0"}
    for name in pair:
        (gpus,) = services[name]["deploy"]["resources"]["reservations"]["devices"]
        assert (gpus["capabilities"], gpus["count"]) == (["gpu"], 2)
        assert engine in " ".join(services[name]["entrypoint"])
        assert services[name]["environment"]["KVBUS_NATS_USER"] == "rank"


@pytest.mark.parametrize("engine", ENGINES)
def test_kustomize_takes_an_engines_example_in_the_workers_place(engine, tmp_path):
    shutil.copytree(files.DEPLOY, folder := tmp_path / "deploy")
    listing = folder / "kustomization.yaml"
    listing.write_text(listing.read_text().replace("/workers.yaml", f"/{engine}.yaml"))
    objects = yaml.safe_load_all(files.output_of("kubectl", "kustomize", folder))
    pods = {
        o["metadata"]["name"]: o["spec"]["template"] for o in objects if o["kind"] == "Deployment"
    }
    for role in ("prefill", "decode"):
        (container,) = pods[f"kvbus-{engine}-{role}"]["spec"]["containers"]
        assert container["resources"]["limits"]["nvidia.com/gpu"] == 1
        assert re.fullmatch(r"YOUR-REGISTRY/[\w-]+:[\d.]+", container["image"])
        assert re.fullmatch(r"kvbus-settings-\w+", container["envFrom"][0]["configMapRef"]["name"])
        assert "httpGet" not in container["livenessProbe"]  # /health fails during a drain


def test_panels_are_distinct_and_do_not_overlap():
    panels = files.dashboard()["panels"]
    assert len({panel["id"] for panel in panels}) == len(panels)
    cells = [
        cell
        for box in (panel["gridPos"] for panel in panels)
        for cell in itertools.product(
            range(box["x"], box["x"] + box["w"]), range(box["y"], box["y"] + box["h"])
        )
    ]
    assert len(set(cells)) == len(cells)
    assert max(x for x, _ in cells) < 24


def test_the_dashboard_shows_every_metric_of_a_rank():
    queries = " ".join(query for _, query in files.dashboard_queries())
    assert [name for name in catalog.METRICS if name not in queries] == []
