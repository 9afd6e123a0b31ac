"""The `kvbus` command, run as a user runs it."""

import contextlib
import json
import os
import pty
import re
import secrets
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from kvbus import KVBusError, KVLayout, Rank
from kvbus.services import devices
from kvbus.tools.bench.pattern import PatternPool
from kvbus.tools.bench.soaker import Soaker
from kvbus.tools.local import nats_binary
from tests.support.command import Command, kvbus, refused
from tests.support.host import until

SMALL = ["--tokens", "100", "--layers", "2", "--repeats", "2"]
ONE_OF_EACH_FAULT = {"kill": 1, "stop": 1, "bus_restart": 1, "bus_outage": 1, "gil_hold": 1}


@pytest.fixture
def interpreter(monkeypatch):
    """Commands run the device kernel in Triton's interpreter."""
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # other tests are running beside these


def test_bench_reports_both_transports_beside_the_machines_limits():
    report = json.loads(kvbus("bench", *SMALL, "--json"))
    assert report["native_loop"]
    assert [row["transport"] for row in report["results"]] == ["shm", "tcp"]
    for row in report["results"]:
        assert row["bytes"] == 100 * 2 * 2 * 8 * 256 + 64
        assert row["over_memcpy"] == pytest.approx(row["gb_per_s"] / row["memcpy_gb_per_s"])
        assert row["over_tcp_stream"] == pytest.approx(row["gb_per_s"] / row["tcp_stream_gb_per_s"])


def test_bench_takes_tp_sizes_and_a_bus_and_draws_progress_on_a_terminal(nats):
    shape = ["--prefill-tp", "4", "--decode-tp", "3", "--wrapped", "--transport", "shm"]
    reader, terminal = pty.openpty()
    environment = {"KVBUS_NATS": nats.url, "TERM": "xterm"}
    with Command("bench", *SMALL, *shape, stderr=terminal, env=environment) as command:
        os.close(terminal)
        drawn = b""
        with open(reader, "rb", buffering=0) as screen, contextlib.suppress(OSError):
            while more := screen.read(4096):
                drawn += more
        table, _ = command.communicate()
    assert b"Timing" in drawn
    assert all(words in table for words in ("4 to 3", "memcpy", "TCP stream", "Every byte"))


@pytest.mark.long
def test_the_soak_survives_each_kind_of_fault():
    report = json.loads(kvbus("bench", "--chaos", "--rooms", "4000", "--seed", "1", "--json"))
    assert report["faults"] == ONE_OF_EACH_FAULT
    assert report["outcomes"]["success"] > 1000 > report["outcomes"]["aborted"] > 0
    assert min(report["kinds"][kind] for kind in ("handoff", "return", "migration", "claim")) > 100
    for fault in ("bus_outage", "gil_hold"):  # each outlasts `peer_timeout`, so peers must notice
        assert any(reason.startswith("peer_lost") for reason in report["reasons"][fault])
    assert report["problems"] == []


@pytest.mark.long
def test_bench_on_a_device_times_ipc_too(interpreter):
    shape = ["--case", "C", "--tokens", "40", "--layers", "2", "--repeats", "1"]
    rows = json.loads(kvbus("bench", *shape, "--device", "CPU:0", "--json"))["results"]
    assert [row["transport"] for row in rows] == ["ipc", "shm", "tcp"]
    for row in rows:
        assert (row["prefill_device"], row["decode_device"]) == ("cpu:0", "cpu:0")
        assert row["bytes"] == 40 * 2 * 2 * 8 * 256 + 64


@pytest.mark.long
@pytest.mark.timeout(600)
def test_the_soak_survives_each_kind_of_fault_on_ipc(interpreter):
    where = ["--device", "cpu:0", "--transport", "ipc"]
    report = json.loads(
        kvbus("bench", "--chaos", "--rooms", "120", "--seed", "1", *where, "--json")
    )
    assert report["faults"] == ONE_OF_EACH_FAULT
    assert report["transports"] == {"ipc": report["outcomes"]["success"]}
    assert report["outcomes"]["success"] > 40 > report["outcomes"]["aborted"] > 0
    assert report["problems"] == []


@pytest.mark.long
@pytest.mark.xdist_group("model")
def test_the_demo_matches_plain_generate_on_ipc(interpreter):
    where = ["--device", "cpu:0", "--transport", "ipc"]
    pages = ["--prefill-page-size", "7", "--decode-page-size", "16"]
    prompt = ["--prompt", "What is the capital of France?", "--max-tokens", "16"]
    output = kvbus("demo", "--verify", *where, *pages, *prompt)
    assert "Paris" in output
    assert re.search(r"transport +ipc,", output)
    assert re.search(r"Verified: all \d+ tokens equal", output)


def test_devices_are_taken_as_people_type_them():
    typed = ["cpu", " CPU ", "Cuda", "cuda:01", "cpu:0"]
    assert [devices.parse("device", text) for text in typed] == [
        *("cpu", "cpu", "cuda:0", "cuda:1", "cpu:0")
    ]
    assert devices.parse_pair("device", "cuda") == ("cuda:0", "cuda:0")
    assert devices.parse_pair("device", "cuda:1, CPU") == ("cuda:1", "cpu")


def test_a_gpu_that_torch_does_not_see_is_named(monkeypatch):
    import torch

    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    devices.check("cuda:1", "cpu:5")
    with pytest.raises(KVBusError, match="can't use cuda:2: torch sees only cuda:0 to cuda:1"):
        devices.check("cuda:0", "cuda:2")


def test_the_pattern_is_the_same_through_torch_and_shows_a_flipped_bit():
    layout = KVLayout.attention(layers=2, kv_heads=4, head_dim=8, dtype="bfloat16", page_size=4)
    plain, torched = (
        PatternPool(layout, Rank(tp=1, tp_size=2), 4, 1, wrapped=False, device=device)
        for device in (devices.Device("cpu:0"), devices.TorchDevice("cpu:0"))
    )
    room, pages = 2**64 - 1, np.array([3, 1])
    for each in (plain, torched):
        each.fill(room, pages, 0, 7)
    assert np.array_equal(plain.pool.kv, torched.pool.kv)
    assert torched.holds(room, pages, 0, 7)
    assert not torched.is_clean(pages)
    torched.pool.kv[3][1, 2, 1, 7] ^= 1
    assert not torched.holds(room, pages, 0, 7)
    torched.wipe(pages, 0)
    assert torched.is_clean()


def test_the_soaks_checks_can_fail(fleet, monkeypatch):
    def with_one_flipped_bit(self, room, pages, slot, num_tokens):
        fill(self, room, pages, slot, num_tokens)
        self.pool.kv[5].view("u2")[pages[0], 0, 1, 7] ^= 1

    fill = PatternPool.fill
    monkeypatch.setattr(PatternPool, "fill", with_one_flipped_bit)
    roles = "prefill", "decode"
    sides = [Soaker(role, role, role, 4, 64, False, fleet.options) for role in roles]
    for side in sides:
        fleet.callback(side.close)
    with ThreadPoolExecutor() as pool:
        jobs = [[1, None, 9, None]], [[1, "prefill", 9, None]]
        outcomes = list(pool.map(Soaker.run, sides, jobs))
    assert outcomes == [{"corrupt": 1}] * 2  # a sender checks its pages too


def test_plan_shows_who_sends_what_and_who_is_idle():
    shapes = [
        "--layout",
        "layers=15, kv_heads=2",
        "--prefill",
        "tp=4,stages=7+8",
        "--decode",
        "tp=2",
    ]
    report = json.loads(kvbus("plan", *shapes, "--json"))
    assert [
        [row[key] for key in ("prefill", "decode", "layers", "heads")] for row in report["routes"]
    ] == [
        ["pp0 tp0", "tp0", "0-6", "0"],
        ["pp1 tp0", "tp0", "7-14", "0"],
        ["pp0 tp2", "tp1", "0-6", "1"],
        ["pp1 tp2", "tp1", "7-14", "1"],
    ]
    assert report["idle"] == ["pp0 tp1", "pp0 tp3", "pp1 tp1", "pp1 tp3"]
    assert "15 KiB a token in all" in kvbus("plan", *shapes)


@pytest.mark.long
def test_doctor_says_what_works_and_how_to_get_the_rest(nats):
    findings = {f["check"]: f for f in json.loads(kvbus("doctor", "--nats", nats.url, "--json"))}
    assert all(findings[n]["ok"] for n in ("bus", "native loop", "transport shm", "transport tcp"))
    assert {"RDMA devices", "locked memory"} <= findings.keys()
    assert "[mori]" in findings["transport mori"]["detail"]
    assert "@" not in findings["bus"]["detail"]


@pytest.mark.long
@pytest.mark.parametrize("interpret", ["1", "0"])
def test_doctor_checks_the_kernel_and_ipc_on_a_device(nats, monkeypatch, interpret):
    monkeypatch.setenv("TRITON_INTERPRET", interpret)
    asked = "doctor", "--nats", nats.url, "--json", "--device", "cpu:0", "--transport", "ipc"
    with Command(*asked) as command:
        findings = {f["check"]: f for f in json.loads(command.communicate()[0])}
    assert (findings["device cpu:0"]["ok"], command.returncode) == (True, interpret == "0")
    for check in ("kernel on cpu:0", "transport ipc"):
        assert findings[check]["ok"] == (interpret == "1")
        assert ("TRITON_INTERPRET=1" in findings[check]["detail"]) == (interpret == "0")


def test_doctor_fails_on_what_is_needed():
    named = "--transport", "tcp,nixl", "--engine", "vLLM"
    with Command("doctor", "--nats", "127.0.0.1:1", *named) as command:
        table, errors = command.communicate()
    assert (command.returncode, errors) == (
        1,
        "kvbus: this can't be used: bus, transport nixl, engine vllm\n",
    )
    assert "connection refused" in table
    assert "vllm is not installed" in table


BAD_INPUT = {
    "can't reach NATS at nats://127.0.0.1:1": ["bench", "--nats", "nats://secret@127.0.0.1:1"],
    "can't reach NATS": ["demo", "--nats", "127.0.0.1:1"],
    "unknown transport 'pigeon'": ["demo", "--transport", "pigeon"],
    r"unknown transport '[red]\x1b'": ["bench", "--transport", "[red]\x1b"],
    "the prompt is empty": ["demo", "--prompt", " "],
    "--device must be cpu, cuda, or numbered like cuda:1, not 'gpu'": ["demo", "--device", "gpu"],
    "prefill's and decode's, not 3": ["bench", "--device", "cpu,cpu,cpu"],
    "can't use cuda:99": ["demo", "--model", "no/such-model", "--device", "cpu,CUDA:99"],
    "can't use cuda:98": ["up", "--model", "no/such-model", "--device", "cuda:98"],
    "not 'cuda:0,cuda:1'": ["serve", "decode", "--device", "cuda:0,cuda:1"],
    "--engine must be sglang or vllm, not 'tgi'": ["doctor", "--engine", "tgi"],
    "unknown case 'Z'": ["bench", "--case", "Z"],
    "the machine has": ["bench", "--tokens", "16000000"],
    "--repeats": ["bench", "--repeats", "0"],
    "peer_timeout must be": ["bench", "--peer-timeout", "soon"],
    "is not a program": ["bench", "--nats-server", "/no/such/file"],
    "nats-server did not start": ["bench", "--nats-server", "false"],
    "dtype differs: prefill has 'float16', decode has 'bfloat16'": [
        "plan",
        "--prefill",
        "dtype=fp16",
    ],
    "lacks 30-31": ["plan", "--decode", "stages=15+15"],
    "unknown key 'heads'": ["plan", "--layout", "heads=4"],
}


@pytest.mark.parametrize("words", BAD_INPUT)
def test_bad_input_gets_one_sentence(words):
    assert words in refused(*BAD_INPUT[words])


def test_a_missing_extra_is_named():
    hide = "import sys; sys.modules['transformers'] = None; from kvbus.cli.main import main; main()"
    result = subprocess.run([sys.executable, "-c", hide, "demo"], capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "[serve] extra" in result.stderr


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_nothing_outlives_a_command_and_no_child_shows_a_secret(ending):
    secret = secrets.token_hex(8)
    with Command("bench", *SMALL, "--repeats", "100000", env={"KVBUS_CLUSTER": secret}) as command:

        def connected():
            servers = [p for p in command.family() if p.name() == "nats-server"]
            return servers and len(servers[0].net_connections()) == 3 and servers[0]

        server = until(connected, "both ranks to reach the embedded server")
        assert {c.laddr.ip for c in server.net_connections()} == {"127.0.0.1"}
        lines = [" ".join(process.cmdline()) for process in command.family()]
        assert not [line for line in lines if secret in line or "nats://" in line]
        os.killpg(command.pid, ending) if ending == signal.SIGINT else command.send_signal(ending)
        _, errors = command.communicate()
        assert (command.returncode != 0, errors) == (True, "")


@pytest.fixture
def bare_machine(monkeypatch, tmp_path):
    """No nats-server anywhere, and the distribution that the test names."""
    tools = tmp_path / "bin"
    tools.mkdir()
    monkeypatch.delenv(nats_binary.SETTING, raising=False)
    monkeypatch.setenv("PATH", str(tools))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(nats_binary, "_SYSTEM_FOLDER", str(tmp_path / "sbin"))
    return lambda *family: monkeypatch.setattr(nats_binary, "_distribution_family", lambda: family)


def test_the_server_is_looked_for_in_order(bare_machine, monkeypatch, tmp_path):
    for folder in ("kvbus", "sbin", "bin", "named"):
        program = tmp_path / folder / "nats-server"
        program.parent.mkdir(exist_ok=True)
        program.touch(0o755)
        if folder == "named":
            monkeypatch.setenv(nats_binary.SETTING, str(program))
        assert nats_binary.find(pytest.fail) == program


def test_elsewhere_than_debian_the_install_command_is_given(bare_machine):
    bare_machine("arch")
    with pytest.raises(KVBusError, match="get it with: conda install -c conda-forge nats-server"):
        nats_binary.find(pytest.fail)


def test_an_unpacking_that_fails_says_what_to_run(bare_machine):
    bare_machine("ubuntu", "debian")
    told = []
    with pytest.raises(KVBusError, match=r"could not unpack.*apt-get install nats-server"):
        nats_binary.find(told.append)
    assert "unpacking" in told[0]
