"""Commands to a whole fleet of real workers, each seen by its effect at the gateway."""

import contextlib
import json
import signal
import socket
import threading

import numpy as np
import openai
import pytest
from safetensors.numpy import save_file

import kvbus
from kvbus import control, weights
from tests.support.command import Command
from tests.support.completions import GO, HOLD, complete
from tests.support.host import PATIENCE_S, until
from tests.support.served import Site

pytestmark = pytest.mark.long

NAMES = ("p0", "p1", "d0", "d1")


@pytest.fixture(scope="module")
def shared(nats):
    with Site(nats.url) as site:
        yield site.start(*NAMES, gateway={"retries": 0})


@pytest.fixture
def four(shared):
    """Two workers of each role, all with the same weights. The gateway retries nothing."""
    yield shared
    for name in NAMES:
        shared.send(name, control.Resume())
        for lora in shared.load(name, "loras"):
            shared.send(name, control.UnloadLora(lora))
    if len({str(shared.send(name, control.CheckWeights())) for name in NAMES}) > 1:
        to_all(shared, update(0))


def embedding(seed):
    return np.random.default_rng(seed).random((257, 32), np.float32)


def update(seed, **options):
    tensors = {"embedding": control.Tensor.of(embedding(seed))}
    return control.UpdateWeights(tensors=tensors, **options)


def lora(name, shift):
    """It adds `shift` to each byte of the synthetic model's answer."""
    tensors = {"shift": control.Tensor.of(np.array([shift]))}
    return control.LoadLora(name, tensors=tensors, config={"lora_alpha": 1})


def to_all(site, command, **options):
    result = site.control.send_all(command, PATIENCE_S, **options)
    assert result.ok, result.message
    return result


def holding(site, seed, names=NAMES):
    """The workers that have the weights of this seed."""
    held = {n: site.control.send(n, control.GetWeight("embedding")).replies[0] for n in names}
    return [n for n in names if (held[n].value_as(control.Tensor).numpy() == embedding(seed)).all()]


def having(site, name, names=NAMES):
    return [each for each in names if name in site.load(each, "loras")]


def ready(site):
    return [name for name, worker in site.workers.items() if worker.get("/readyz")[0] == 200]


def models(site):
    return [model["id"] for model in json.loads(site.gateway.get("/v1/models")[1])["data"]]


def ask(client, model):
    return client.completions.create(model=model, prompt="abc", max_tokens=9).choices[0].text


@contextlib.contextmanager
def under_load(site, threads):
    """No request may fail. The synthetic model fails one whose KV came from other weights."""
    client, done, served = site.client(), threading.Event(), []

    def user(number):
        while not done.is_set():
            assert complete(client, prompt := f"request {number} " * 3) == prompt
            served.append(number)

    def one_more_each():
        before = len(served)
        until(lambda: len(set(served[before:])) == 3 or any(each.done() for each in users))

    users = [threads.submit(user, number) for number in range(3)]
    try:
        one_more_each()
        yield
        one_more_each()
    finally:
        done.set()
    for each in users:
        each.result()


@contextlib.contextmanager
def frozen(worker):
    worker.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        worker.process.send_signal(signal.SIGCONT)


def test_a_command_reaches_every_instance_or_those_of_one_role(four):
    result = to_all(four, control.Drain(), role="decode")
    assert ([reply.instance for reply in result.replies], ready(four)) == (
        ["d0", "d1"],
        ["p0", "p1"],
    )
    with pytest.raises(openai.InternalServerError, match=r"no decode server .* takes requests"):
        complete(four.client())
    assert len(to_all(four, control.Resume()).replies) == 4
    assert complete(four.client()) == "hello"


def test_the_merged_result_names_each_failure(four):
    four.send("p1", control.OpenSession("chat"))
    four.send("d0", control.OpenSession("chat"))
    result = four.control.send_all(control.CloseSession("chat"), PATIENCE_S)
    assert (result.ok, [reply.ok for reply in result.replies]) == (False, [0, 1, 1, 0])
    assert result.message == "prefill 'p0', decode 'd1': there is no open session 'chat'"


def test_a_session_has_one_id_everywhere_and_a_failed_open_is_undone(four):
    [drawn] = {reply.value["id"] for reply in to_all(four, control.OpenSession()).replies}
    to_all(four, control.CloseSession(drawn))
    four.send("d0", control.OpenSession("taken"))
    assert "open already" in four.control.send_all(control.OpenSession("taken")).message
    assert [four.load(name, "model")["sessions"] for name in NAMES] == [0, 0, 1, 0]
    four.send("d0", control.CloseSession("taken"))


def test_a_lora_is_a_model_only_where_both_roles_have_the_same_content(four):
    client = four.client()
    to_all(four, lora("next", 1), role="prefill")
    four.send("d0", lora("next", 2))
    assert models(four) == ["synthetic"]
    with pytest.raises(openai.NotFoundError, match="don't both have that LoRA"):
        ask(client, "next")

    four.send("d1", lora("next", 1))
    until(lambda: models(four) == ["next", "synthetic"])
    assert [ask(client, model) for model in ["next"] * 4 + ["synthetic"]] == ["bcd"] * 4 + ["abc"]

    four.send("p1", control.UnloadLora("next"))
    to_all(four, control.UnloadLora("next"))
    until(lambda: models(four) == ["synthetic"])
    assert "there is no LoRA" in four.control.send_all(control.UnloadLora("next")).message


def test_a_load_that_fails_anywhere_is_undone_but_earlier_loads_stay(four):
    four.send("p0", lora("next", 1))
    four.send("d1", lora("next", 2))
    result = four.control.send_all(lora("next", 1), PATIENCE_S)
    assert not result.ok
    assert "decode 'd1': another LoRA" in result.message
    assert result.message.endswith("it was undone")
    assert having(four, "next") == ["p0", "d1"]


def test_a_load_of_folders_that_differ_between_hosts_is_undone(site, tmp_path, monkeypatch):
    site.gateway, site.workers = site.serve("gateway"), {}
    for shift, name in enumerate(("p0", "d0")):
        (folder := tmp_path / name / "adapter").mkdir(parents=True)
        save_file({"shift": np.array([shift])}, folder / "adapter_model.safetensors")
        monkeypatch.setenv("HOME", str(folder.parent))
        site.add(name)
    result = site.control.send_all(control.LoadLora("next", "~/adapter"), PATIENCE_S)
    assert (result.ok, result.message.count("its copy's digest is")) == (False, 2)
    assert having(site, "next", site.workers) == []


def test_updates_roll_through_the_fleet_under_load(four, threads):
    with under_load(four, threads):
        to_all(four, update(1, version="v9"))
        assert holding(four, 1) == [*NAMES]
        with weights.Offer("step-2", {"embedding": embedding(2)}, **four.options):
            to_all(four, control.UpdateWeights(source="step-2"))
    assert holding(four, 2) == ready(four) == [*NAMES]
    assert {four.send(name, control.CheckWeights())["version"] for name in NAMES} == {"v10@step-2"}
    again = four.control.send_all(update(3, version="v10@step-2"))
    assert (again.ok, holding(four, 3)) == (False, [])
    assert again.message.endswith("new weights need another; nothing was changed")


def test_bad_weights_stop_a_rollout_at_its_first_instance_which_serves_on(four, threads):
    with under_load(four, threads):
        result = four.control.send_all(control.UpdateWeights("/no/such/folder"), PATIENCE_S)
    assert (result.ok, ready(four)) == (False, [*NAMES])
    assert "there is no folder" in result.message
    assert "stopped at prefill 'p0', and did not reach prefill 'p1', decode 'd0'" in result.message


def test_a_rollout_leaves_a_drained_instance_drained(four):
    four.send("d1", control.Drain())
    assert to_all(four, update(4)).message.endswith("still drained: decode 'd1'")
    assert (holding(four, 4), ready(four)) == ([*NAMES], ["p0", "p1", "d0"])


def test_a_rollout_is_not_ok_if_an_instance_has_gone_back_to_other_weights(four, threads):
    for name in ("p1", "d0"):
        four.send(name, control.Drain())
    four.send("d1", HOLD)
    with complete(four.client(), stream=True) as stream:  # the rollout will wait for it on d1
        next(stream)
        for name in ("p1", "d0"):
            four.send(name, control.Resume())
        rolling = threads.submit(four.control.send_all, update(5, version="new"), PATIENCE_S)
        until(lambda: "drained" in four.workers["d1"].get("/readyz")[1])
        four.send("p0", update(6, version="other"))  # as after a restart
    result = rolling.result()
    four.send("d1", GO)
    assert not result.ok
    assert "prefill 'p0': its weights version is 'other', and not 'new'" in result.message


def test_weights_go_from_one_instance_to_another_with_their_version(four):
    four.send("p0", update(7, version="seven"))
    assert "no other server 'p0'" in four.control.send("p0", control.SendWeights("p0")).message
    four.send("p0", control.SendWeights("d1"))
    assert holding(four, 7) == ["p0", "d1"]
    assert four.send("d1", control.CheckWeights()) == four.send("p0", control.CheckWeights())
    four.send("p1", control.Drain())
    assert complete(four.client()) == "hello"
    four.send("p0", update(8))  # its offer has ended


def test_a_frozen_server_is_named_and_no_change_that_needs_it_begins(four):
    with frozen(four.workers["d0"]):
        flushed = four.control.send_all(control.Flush(), 4)
        refused = [four.control.send_all(each, 1) for each in (lora("next", 1), update(9))]
        sent = four.control.send("p0", control.SendWeights("d0"), 1)
        listing = json.loads(run(four, "ps", "--json")[1])
    assert [reply.instance for reply in flushed.replies if reply.ok] == ["p0", "p1", "d1"]
    for result in (flushed, *refused, sent):
        assert (result.ok, result.silent) == (False, ("the server of decode 'd0'",))
    assert listing["silent"] == ["the server of decode 'd0'"]
    assert (having(four, "next"), holding(four, 9)) == ([], [])


def test_a_load_is_undone_even_on_a_server_that_freezes_in_the_middle(four, threads):
    with contextlib.ExitStack() as stack:
        four.send("d0", HOLD)
        four.send("d1", control.Drain())
        next(stack.enter_context(complete(four.client(), stream=True)))
        # The load waits behind this drain, which waits for that request.
        draining = four.control.submit("d0", control.Drain(), PATIENCE_S)
        until(lambda: "drained" in four.workers["d0"].get("/readyz")[1])
        loading = threads.submit(four.control.send_all, lora("next", 1), 5)
        until(lambda: having(four, "next") == ["p0", "p1", "d1"])
        with frozen(four.workers["d0"]):
            stack.close()
            until(lambda: not having(four, "next", ["p0", "p1", "d1"]))
    result = loading.result()
    assert (result.ok, result.silent, draining.result().ok) == (False, ("decode 'd0'",), True)
    four.send("d0", GO)
    assert having(four, "next") == []


def test_a_server_that_dies_stops_a_rollout_and_the_next_one_goes_on_without_it(site, threads):
    site.start(*NAMES, "d2")
    site.workers["d2"].process.kill()  # it is remembered, but is no part of the fleet
    site.send("d1", control.Drain())
    site.send("d0", HOLD)
    with complete(site.client(), stream=True) as stream:
        next(stream)
        site.send("d1", control.Resume())
        rolling = threads.submit(site.control.send_all, update(1), 10)
        until(lambda: "drained" in site.workers["d0"].get("/readyz")[1])
        site.workers["d0"].process.kill()
    alive = ["p0", "p1", "d1"]
    with under_load(site, threads):
        result = rolling.result()
    assert (result.ok, holding(site, 1, alive)) == (False, ["p0"])
    assert "the update stopped at decode 'd0'" in result.message
    to_all(site, update(1))
    assert (holding(site, 1, alive), complete(site.client())) == (alive, "hello")


def test_a_command_that_the_engine_lacks_fails_by_name(four):
    for name, command in {
        "attach-storage": control.AttachStorage("file"),
        "detach-storage": control.DetachStorage(),
        "clear-storage": control.ClearStorage(),
        "start-expert-record": control.StartExpertRecord(),
        "stop-expert-record": control.StopExpertRecord(),
        "dump-expert-record": control.DumpExpertRecord(),
        "dumper": control.Dumper("get"),
        "update-weights-from-ipc": control.UpdateWeightsFromIpc({}),
    }.items():
        result = four.control.send("d0", command)
        assert (result.ok, result.message) == (False, f"decode 'd0': a kvbus server has no {name}")
    with pytest.raises(kvbus.UsageError, match="one instance at a time"):
        four.control.send_all(control.SendWeights("d0"))
    with pytest.raises(kvbus.UsageError, match="only a Query"):
        four.control.survey(control.CheckWeights(action="reset"))


def run(site, *arguments):
    with Command(*arguments, env=site.env) as command:
        output, errors = command.communicate()
    return command.returncode, output + errors


def test_ctl_and_ps_as_typed(four, tmp_path):
    (folder := tmp_path / "my adapter").mkdir()
    save_file({"shift": np.array([1])}, folder / "adapter_model.safetensors")
    np.save(tmp_path / "embedding.npy", embedding(10))
    for words in (
        ["--all", "load_lora", "name=org/next:1", f"path={folder}/", "pinned=yes"],
        ["update-weights", f"folder={tmp_path}", "version=007", "--role", "Prefill"],
        ["p0", "send-weights", "to=d0", "--timeout", "1m"],
    ):
        status, said = run(four, "ctl", *words)
        assert status == 0, said
    assert holding(four, 10) == ["p0", "p1", "d0"]
    assert ask(four.client(), "org/next:1") == "bcd"
    assert four.load("d1", "loras")["org/next:1"]["pinned"]

    assert run(four, "ctl", "--role=decode", "close-session", "id=x") == (
        1,
        "kvbus: decode 'd0', decode 'd1': there is no open session 'x'\n",
    )
    rows = [line.split() for line in run(four, "ps")[1].splitlines()]
    d0 = ["d0", "decode", "kvbus", socket.gethostname(), four.workers["d0"].url, "yes", "007", "0"]
    assert [*d0, "0%", "org/next:1"] in [[*row[:9], *row[11:]] for row in rows]
