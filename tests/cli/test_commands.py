"""`kvbus up`, `serve`, `ps`, `why` and `ctl`, as typed."""

import json
import os
import re
import signal
import socket
import tempfile
from concurrent.futures import Future

import pytest

from kvbus import UsageError, control
from kvbus.cli import ctl
from kvbus.cli.common import resolve
from kvbus.messages.arguments import build
from kvbus.services.serving.settings import GatewaySettings, WorkerSettings
from tests.support.command import Command, kvbus, refused
from tests.support.engine_commands import LoadAdapter, handle
from tests.support.fleet import grid, hand_off
from tests.support.host import PATIENCE_S, until
from tests.support.served import Samples, fetch

ANY_PORTS = ["--http-port", "0", "--metrics-port", "0", "--nats-port", "0"]


@pytest.fixture
def on_the_bus(site, monkeypatch):
    for name, text in site.env.items():
        monkeypatch.setenv(name, text)


@pytest.mark.long
@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 0), (signal.SIGKILL, -9)])
def test_up_serves_restarts_a_dead_worker_and_leaves_nothing_behind(number, status):
    arguments = ["up", "--model", "synthetic", "--metrics-interval", "0.1", *ANY_PORTS]
    with (
        tempfile.TemporaryFile("w+") as log,
        Command(*arguments, env={"KVBUS_NATS_TOKEN": 'to"ken'}, stderr=log) as up,
    ):
        shown = dict(line.split(None, 1) for line in iter(up.stdout.readline, "\n"))
        assert shown.keys() == {"gateway", "metrics", "bus", "prefill", "decode"}
        body = json.dumps({"model": "synthetic", "prompt": "hi"}).encode()
        url = shown["gateway"].strip() + "/completions"
        assert '"text":"hi"' in fetch(url, body)[1]
        until(lambda: Samples(fetch(shown["metrics"].strip())[1])("kvbus_transfers_total") == 2)
        if status == 0:
            assert "authorization" in refused("ps", "--nats", shown["bus"].strip()).lower()
            os.kill(int(shown["decode"].split()[-1]), signal.SIGKILL)
            until(lambda: fetch(url, body)[0] == 200)
        assert not any('to"ken' in " ".join(process.cmdline()) for process in up.family())
        up.send_signal(number)
        assert up.wait(PATIENCE_S) == status
        log.seek(0)
        assert 'to"ken' not in log.read() + str(shown)


def test_a_port_in_use_and_a_missing_bus_are_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        sentence = refused("up", "--model", "synthetic", *ANY_PORTS, "--http-port", port)
        assert f"the gateway service can't have 127.0.0.1 port {port}" in sentence
    assert "can't reach NATS" in refused("serve", "metrics", "--http-port=0", "--nats=127.0.0.1:1")


def test_a_flag_beats_a_variable_which_beats_a_table_which_beats_the_top(tmp_path, monkeypatch):
    file = tmp_path / "kvbus.toml"
    file.write_text(
        "\ufeffpage_size = 1\npool_tokens = 1\nchunk_tokens = 1\nmax_requests = 1\nretries = 1\n"
        'transports = ["tcp"]\nfence_timeout = "none"\nrdma_devices = {0 = ["a", "b"]}\n'
        "[prefill]\npage_size = 2\npool_tokens = 2\nchunk_tokens = 2\n[decode]\nmax_requests = 9\n"
    )
    monkeypatch.setenv("KVBUS_PAGE_SIZE", "3")
    monkeypatch.setenv("KVBUS_POOL_TOKENS", "3")
    got = resolve(WorkerSettings, {"page_size": "4"}, str(file), "prefill")
    assert (got.page_size, got.pool_tokens, got.chunk_tokens, got.max_requests) == (4, 3, 2, 1)
    assert (got.transports, got.fence_timeout) == (("tcp",), None)
    assert got.engines(0).rdma_devices == ("a", "b")


BAD_FILES = {
    "unknown key 'retires' in .*toml; did you mean 'retries'": "retires = 1",
    r"unknown key 'modle' in \[decode\] of .*did you mean 'model'": "[decode]\nmodle = 'x'",
    r"unknown key 'model' in \[gateway\]": "[gateway]\nmodel = 'x'",
    "unknown key 'gatway'.*did you mean 'gateway'": "[gatway]",
    "must be a table": "gateway = 1",
    r"http_port in \[gateway\] of .* must be an integer, not 'x'": "[gateway]\nhttp_port = 'x'",
    "not valid TOML.*line 2": "\nretries = = 1",
    "needs both prefill_urls and decode_urls": "engine = 'vllm'\nprefill_urls = 'http://a:1'",
    "must be URLs like": "prefill_urls = ['host:80']",
}


@pytest.mark.parametrize("words", BAD_FILES)
def test_a_mistake_in_a_file_is_named(tmp_path, words):
    (file := tmp_path / "kvbus.toml").write_text(BAD_FILES[words])
    with pytest.raises(UsageError, match=words):
        resolve(GatewaySettings, {}, str(file), "gateway")


def test_a_service_reads_its_file_and_warns_of_a_misspelt_variable(site, tmp_path):
    (file := tmp_path / "kvbus.toml").write_text("[decode]\nname = 'from-the-file'")
    worker = site.serve("decode", config=file, pool_token=1).wait_until_ready()
    assert worker.logged("did you mean 'KVBUS_POOL_TOKENS'", service="from-the-file")


@pytest.mark.usefixtures("on_the_bus")
@pytest.mark.long
def test_ps_and_why(fleet):
    prefill, decode = fleet.start("prefill", "p\x1b[2J[b]"), fleet.start("decode", "d0")
    hand_off(prefill, decode, name=prefill.managers[0].name)
    fleet.start("decode", "half", grid(tp=2)[:1])
    decode.open(77, "nobody")
    hung = Future()
    fleet.callback(hung.cancel)
    handle(decode, control.Loads, lambda *_: hung)

    table = until(lambda: (t := kvbus("ps")).count("0.0.0") == 3 and t)
    assert re.search(r"p\\x1b\[2J\[b\] +prefill +0.0.0 +yes +1 shm +0 +- +1 +0", table)
    assert "decode 'half' tp1: did not answer" in table
    with Command("ps", "--watch", "--json", "--timeout", "0.3") as watch:
        listings = map(json.loads, watch.stdout)
        ranks = next(listing["ranks"] for listing in listings if len(listing["ranks"]) == 3)
        assert (ranks[1]["instance"], ranks[1]["rooms"]["oldest"]) == ("d0", "77")
        prefill.close()
        later = next(x for x in listings if [r["instance"] for r in x["ranks"]] == ["d0", "half"])
        assert later["silent"] == ["decode 'half' tp1"]

    story = kvbus("why", "chatcmpl-77", "--timeout", "2").splitlines()
    assert "opened the room" in story[0]
    assert story[-1].startswith("Room 77: decode 'd0' waits: no prefill instance answers to")
    told = json.loads(kvbus("why", "77", "--json", "--timeout", "2"))
    assert (told["room"], told["state"], len(told["events"])) == ("77", "waiting", 1)
    assert "knows room 78" in refused("why", "78", "--timeout", "0.1")


@pytest.mark.usefixtures("on_the_bus")
@pytest.mark.long
def test_ctl_reads_typed_arguments_by_the_commands_types(fleet):
    engine = fleet.start("decode", "d0", rdma_devices="a")
    handle(engine, LoadAdapter, lambda _, command: {"name": command.name})
    assert "is now" in kvbus("ctl", "d0", "set", "waiting-timeout=7", "weights_version=007")
    got = json.loads(kvbus("ctl", "d0", "get", "--json"))["replies"][0]["value"]
    assert (got["waiting_timeout"], got["weights_version"]) == (7, "007")
    assert got["rdma_devices"] == ["a"]
    assert '"name": "1,2=[3]"' in kvbus("ctl", "d0", "load-adapter", "name=1,2=[3]")
    assert "no setting 'b'" in refused("ctl", "d0", "get", "names=port,b")
    assert "did you mean 'drain'" in refused("ctl", "d0", "drian")


TYPED = [
    ("load-lora name=007 path=/a=b pinned=Yes", control.LoadLora("007", "/a=b", pinned=True)),
    ("release-memory tags=kv_cache,weights,", control.ReleaseMemory(("kv_cache", "weights"))),
    ("open-session id=1 idle-timeout=5m", control.OpenSession("1", idle_timeout=300)),
    ('set engine={"batch":8}', control.Set(engine={"batch": 8})),
    (
        'start-profile activities=["CPU"] with_stack=off num_steps=3',
        control.StartProfile(activities=("CPU",), with_stack=False, num_steps=3),
    ),
    (
        "update-weights-from-group names=a,b dtypes=bfloat16,bfloat16 shapes=[[2,3],[]]",
        control.UpdateWeightsFromGroup(("a", "b"), ("bfloat16",) * 2, ((2, 3), ())),
    ),
]


@pytest.mark.parametrize(("line", "command"), TYPED, ids=[line.split()[0] for line, _ in TYPED])
def test_a_typed_line_becomes_its_command(line, command):
    assert build(type(command), ctl.order_for(*line.split())) == command


def test_a_dict_that_is_not_json_gets_an_example():
    with pytest.raises(UsageError, match="engine must be JSON, as in engine='"):
        ctl.order_for("set", "engine=batch=8")
