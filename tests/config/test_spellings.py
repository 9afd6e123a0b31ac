"""Options as people write them, and the variables that Kubernetes writes for them."""

import dataclasses
from datetime import timedelta

import pytest
from typer.testing import CliRunner

import kvbus
from kvbus.cli import serve
from kvbus.cli.main import app
from kvbus.config import options as parse
from kvbus.config.settings import Settings
from kvbus.messages.access import Access
from kvbus.services.serving import config_file
from kvbus.services.serving.settings import SERVICES, GatewaySettings

OPTIONS = {
    option.name: service
    for service, kind in SERVICES.items()
    for option in dataclasses.fields(kind)
}
DURATIONS = {
    option.name: service
    for service, kind in SERVICES.items()
    for option in dataclasses.fields(kind)
    if "seconds" in option.metadata["meaning"].lower()
}


@pytest.mark.parametrize(("name", "service"), DURATIONS.items())
def test_every_duration_takes_units_from_every_source(monkeypatch, tmp_path, name, service):
    kind, file = SERVICES[service], tmp_path / "kvbus.toml"
    file.write_text(f'[{service}]\n{name.replace("_", "-")} = "1m30s"\n')
    assert getattr(kind.resolve({}, config_file.read(str(file), service)), name) == 90
    monkeypatch.setenv(parse.variable(name), "500ms")
    assert getattr(kind.resolve({}), name) == 0.5
    assert getattr(kind.resolve({name: "2m"}), name) == 120


GOOD = [
    ("waiting_timeout", " 1 h 30 min ", 5400),
    ("waiting_timeout", "1.5S", 1.5),
    ("waiting_timeout", "10 seconds", 10),
    ("waiting_timeout", timedelta(minutes=2), 120),
    ("drain_timeout", "0s", 0),
    ("fence_timeout", " Never", None),
    ("staging_bytes", "128MiB", 128 << 20),
    ("staging_bytes", "1e9", 10**9),
    ("staging_bytes", 1e9, 10**9),
    ("staging_bytes", ".5  GiB", 1 << 29),
    ("staging_bytes", "2000000 bytes", 2_000_000),
    ("port", "8998.0", 8998),
    ("failure_probability", "5%", 0.05),
    ("checksum", " Y ", True),
    ("mori_poll_mode", "Event ", "event"),
    ("host", " 10.0.0.5 ", "10.0.0.5"),
    ("aliases", ", my name ,,b,", ("my name", "b")),
    ("transports", "shm tcp,", ("shm", "tcp")),
    ("transports", ["shm, tcp", ""], ("shm", "tcp")),
    ("rdma_devices", " 0 = a, b,; 1=c ;", {0: ("a", "b"), 1: ("c",)}),
    ("rdma_devices", "0=a,1=c", {0: ("a",), 1: ("c",)}),
]


@pytest.mark.parametrize(("name", "written", "meant"), GOOD)
def test_a_spelling_is_understood(name, written, meant):
    assert getattr(Settings.resolve({name: written}), name) == meant


BAD = {
    "waiting_timeout": ["5x", "-5s", "1m30", "1,5s", "s", "0s", "1.2.3s", "5s5", "nan", True],
    "staging_bytes": ["1,5GB", "1e99", "MiB"],
    "port": ["80.5", "inf", "tcp://127.0.0.1:80"],
    "rdma_devices": ["0=a;0=b", "a;0=b", "=a"],
}


@pytest.mark.parametrize(("name", "written"), [(n, w) for n, all_ in BAD.items() for w in all_])
def test_a_spelling_with_no_one_meaning_is_refused(name, written):
    with pytest.raises(kvbus.UsageError, match=name):
        Settings.resolve({name: written})


@pytest.mark.parametrize(
    "written",
    [
        "nats://a:1,nats://b:2,",
        " , nats://a:1 ,, nats://b:2 , ",
        "nats://a:1 nats://b:2\n",
        "a:1, b:2",
        "nats://u:p,q@a:1,b:2",
        ["nats://a:1,", "", " b:2"],
    ],
)
def test_lists_of_servers(written):
    assert str(Settings.resolve({"nats": written}).access()) == "nats://a:1, nats://b:2"


def test_a_host_without_a_scheme_keeps_tls_and_no_host_is_refused():
    assert str(Access.parse("tls://a:1,b:2")) == "tls://a:1, tls://b:2"
    with pytest.raises(kvbus.UsageError, match="one or more URLs"):
        Access.parse(" , ")


def test_no_kubernetes_service_changes_an_option(monkeypatch):
    defaults = [kind.resolve({}) for kind in SERVICES.values()]
    address = "tcp://127.0.0.1:80"
    links = {"SERVICE_HOST": "127.0.0.1", "SERVICE_PORT": "80", "SERVICE_PORT_HTTP": "80"}
    links |= {"PORT": address, "PORT_80_TCP": address, "PORT_80_TCP_PROTO": "tcp"}
    for prefix in ["KVBUS", *(parse.variable(name.removesuffix("_port")) for name in OPTIONS)]:
        for suffix, text in links.items():
            monkeypatch.setenv(f"{prefix}_{suffix}", text)
            assert parse.is_service_link(f"{prefix}_{suffix}")
    assert [kind.resolve({}) for kind in SERVICES.values()] == defaults
    monkeypatch.setenv("KVBUS_ASCEND_STORE_URL", address)
    assert Settings.resolve({}).ascend_store_url == address


def test_a_service_warns_of_a_typo_but_not_of_a_kubernetes_service(monkeypatch, caplog):
    monkeypatch.setattr(serve.logs, "configure", lambda *_: None)
    monkeypatch.setenv("KVBUS_GATEWAY_PORT", "tcp://127.0.0.1:80")
    monkeypatch.setenv("KVBUS_GATEWAY_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KVBUS_PEER_TIMOUT", "5")
    serve._start_log("gateway", GatewaySettings.resolve({}))
    assert "KVBUS_PEER_TIMOUT is no option" in caplog.text
    assert "KVBUS_GATEWAY" not in caplog.text


def test_spaces_part_a_gateways_urls_and_mean_nothing_around_its_host():
    urls = {"prefill_urls": "http://a:1 http://b:2/", "decode_urls": ["http://c:3, http://d:4"]}
    settings = GatewaySettings.resolve({"engine": "vllm", "http_host": " ::1 ", **urls})
    assert settings.prefill_urls == ("http://a:1", "http://b:2")
    assert settings.decode_urls == ("http://c:3", "http://d:4")
    assert settings.http_host == "::1"


def test_a_key_that_is_spelt_twice_is_refused(tmp_path):
    (file := tmp_path / "kvbus.toml").write_text("peer_timeout = 1\nKVBUS_PEER_TIMEOUT = 2\n")
    with pytest.raises(kvbus.UsageError, match="peer_timeout is given twice"):
        config_file.read(str(file), None)


def test_ctl_takes_the_same_spellings(fleet):
    (manager,) = fleet.start("prefill", "p0").managers
    bus = ["--nats", fleet.options["nats"] + ",", "--cluster", fleet.options["cluster"]]

    def ctl(*arguments):
        ran = CliRunner().invoke(app, ["ctl", "p0", *arguments, "--timeout", "1m", *bus])
        assert ran.exit_code == 0, (ran.output, ran.exception)
        return ran.output

    ctl("set", "waiting-timeout=1m30s", "failure_probability=5%")
    assert manager.settings["failure_probability"] == 0.05
    assert '"waiting_timeout": 90.0' in ctl("get", "names=port, waiting_timeout,")


@pytest.mark.parametrize(("command", "shown"), [(["ps"], "p0"), (["why", "42"], "opened the room")])
def test_ps_and_why_take_a_timeout_with_units(fleet, command, shown):
    (manager,) = fleet.start("prefill", "p0").managers
    bus = ["--nats", fleet.options["nats"], "--cluster", fleet.options["cluster"]]
    with manager.sender(42):
        ran = CliRunner().invoke(app, [*command, "--timeout", "1500ms", *bus])
    assert ran.exit_code == 0, (ran.output, ran.exception)
    assert shown in ran.output
