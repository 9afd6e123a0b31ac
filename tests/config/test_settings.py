import math
import socket

import pytest

import kvbus
from kvbus.config.settings import Settings

LAYOUT = kvbus.KVLayout.mla(layers=1, latent_dim=8, dtype="float16", page_size=1)


def test_an_argument_beats_a_variable_which_beats_the_default(monkeypatch):
    variables = {"PEER_TIMEOUT": "7", "PORT": "80", "TRANSPORTS": "tcp, shm", "AUX_OVER_SHM": "no"}
    for name, text in variables.items():
        monkeypatch.setenv(f"KVBUS_{name}", text)
    settings = Settings.resolve({"port": 90})
    assert (settings.port, settings.peer_timeout, settings.fence_timeout) == (90, 7, 20)
    assert (settings.transports, settings.aux_over_shm) == (("tcp", "shm"), False)


def test_the_fence_timer_can_be_turned_off(monkeypatch):
    assert Settings.resolve({"fence_timeout": None}).fence_timeout is None
    monkeypatch.setenv("KVBUS_FENCE_TIMEOUT", "none")
    assert Settings.resolve({}).fence_timeout is None


def test_a_bad_variable_is_named(monkeypatch):
    monkeypatch.setenv("KVBUS_WAITING_TIMEOUT", "soon")
    with pytest.raises(kvbus.UsageError, match=r"KVBUS_WAITING_TIMEOUT must be .* not 'soon'"):
        Settings.resolve({})


@pytest.mark.parametrize(
    ("typed", "nbytes"),
    [("256MiB", 256 << 20), ("256Mi", 256 << 20), ("0.5 gb", 5e8), ("64_000_000", 64e6)],
)
def test_sizes_as_people_type_them(typed, nbytes):
    settings = Settings.resolve({"device_bytes": typed, "staging_bytes": typed})
    assert settings.device_bytes == settings.staging_bytes == nbytes


BAD = {
    "did you mean 'peer_timeout'": {"peer_timout": 1},
    "bootstrap_timeout must be a positive": {"bootstrap_timeout": 0},
    "failure_probability must be a number from 0 to 1": {"failure_probability": 2},
    "unknown transport 'fake'; choose from ipc, xgmi, shm, tcp, mori.*direct": {
        "transports": ["fake"]
    },
    "transport 'broken' failed to load: ModuleNotFoundError": {"transports": ["broken"]},
    "can't reach NATS at nats://127.0.0.1:1: connection refused": {"nats": "127.0.0.1:1"},
    "device_bytes must be a size such as 256MiB, not 'lots'": {"device_bytes": "lots"},
    "device_bytes must be at least": {"device_bytes": "256"},
    "device_share must be above 0": {"device_share": "25"},
    "go together": {"nats_user": "u"},
    "can't read the file that nats_creds names": {"nats_creds": "/no/such/file"},
    "holds no NATS user key": {"nats_creds": "/dev/null"},
    "can't load nats_tls_ca": {"nats_tls_ca": "/dev/null"},
}


@pytest.mark.parametrize("words", BAD)
def test_a_bad_option_is_named(fleet, words):
    with pytest.raises(kvbus.KVBusError, match=words):
        fleet.start("prefill", "p0", **BAD[words])


def test_a_port_in_use_and_a_server_that_is_not_nats_are_named(fleet):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(kvbus.KVBusError, match=f"port {port}: Address already in use"):
            fleet.start("prefill", "p0", port=port)
        with pytest.raises(kvbus.BusError, match="no answer in time"):
            fleet.start("prefill", "p0", nats=f"nats://127.0.0.1:{port}")


def test_a_manager_shows_its_settings_without_the_secrets(fleet):
    manager = fleet.manager("decode", "d0", kvbus.KVPool.allocate(LAYOUT, pages=1))
    manager.weights_version = 3
    assert (manager.settings["peer_timeout"], manager.settings["weights_version"]) == (5, "3")
    assert not {"nats", "nats_token", "nats_password"} & manager.settings.keys()


@pytest.mark.parametrize(
    ("options", "seconds"),
    [
        ({}, 0),
        ({"transports": ["direct", "tcp"]}, 26),
        ({"transports": ["direct"], "fence_timeout": None}, math.inf),
    ],
)
def test_only_one_sided_transports_need_a_fence(fleet, options, seconds):
    pool = kvbus.KVPool.allocate(LAYOUT, pages=1)
    assert fleet.manager("decode", "d0", pool, **options).max_fence_s == seconds
