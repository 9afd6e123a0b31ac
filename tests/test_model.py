"""The real model, and torch's tensors."""

import re

import pytest

import kvbus
from kvbus.apps.local.child import Child
from kvbus.cli import demo
from tests.support.command import kvbus as run
from tests.support.command import refused

pytestmark = pytest.mark.xdist_group("model")


@pytest.fixture(autouse=True)
def _one_thread(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # other tests are running beside these


@pytest.mark.parametrize(
    ("transport", "options"),
    [("shm", []), ("tcp", ["--transport", "tcp", "--prefill-page-size", "7"])],
    ids=["defaults", "tcp with two page sizes"],
)
def test_the_demo_matches_plain_generate(transport, options):
    prompt = ["--prompt", "What is the capital of France?", "--max-tokens", "16"]
    output = run("demo", "--verify", *prompt, *options)
    assert "Paris" in output
    assert f"{transport}, first token by shm" in output
    assert re.search(r"Verified: all \d+ tokens equal", output)
    assert len(set(re.search(r"prefill (\d+), decode (\d+)", output).groups())) == 2


def test_zeroed_kv_does_not_match_and_verification_says_so(fleet, monkeypatch):
    from kvbus.apps.workers import worker

    sizes = {"model": demo.MODEL, "page_size": 16, "pool_tokens": 64, "options": fleet.options}
    kind = "kvbus.apps.workers.worker:DecodeWorker"
    with Child("d0", kind, {"name": "d0", **sizes}) as decode:
        prefill = worker.PrefillWorker("p0", **sizes)
        fleet.callback(prefill.close)
        decode.ready()
        tokens = prefill.encode(demo.PROMPT, 8)
        reference = prefill.reference(tokens, 8)

        def answer(room):
            decode.begin("decode", "p0", room, len(tokens), 8)
            prefill.prefill(room, tokens)
            return [token for token, _ in decode.items()]

        assert answer(1) == reference
        monkeypatch.setattr(worker, "store", lambda _, pool, *__: [kv.fill(0) for kv in pool.kv])
        zeroed = answer(2)
    assert zeroed[0] == reference[0]  # the first token comes by aux
    with pytest.raises(kvbus.KVBusError, match="differs from plain generate"):
        demo._compare(zeroed, reference)


def test_a_folder_that_holds_no_model_is_named(tmp_path):
    assert f"can't load model '{tmp_path}'" in refused("demo", "--model", str(tmp_path))


def test_a_prompt_longer_than_the_pool_is_refused():
    sentence = refused("demo", "--prompt", "word " * 100, "--pool-tokens", "64")
    assert re.search(r"the prompt has \d+ tokens, and the pool holds 64", sentence)


def test_tensors_serve_as_pools_page_lists_and_readiness(fleet):
    import torch

    layout = kvbus.KVLayout.attention(
        layers=1, kv_heads=2, head_dim=4, dtype=torch.bfloat16, page_size=2
    )
    own, aux = torch.randn(2, 3, 2, 2, 4).bfloat16(), torch.arange(8).reshape(2, 4)
    source = kvbus.KVPool.wrap(layout, kv=own, aux=[aux])
    target = kvbus.KVPool.allocate(layout, pages=3, aux_bytes=32)
    sender = fleet.manager("prefill", "p0", source).sender(torch.tensor(1))
    receiver = fleet.manager("decode", "d0", target).receiver("p0", 1)
    computed = torch.futures.Future()
    receiver.init(torch.tensor([2, 0], dtype=torch.int32), 4, 0)
    sender.init(4, 1)
    sender.send(torch.tensor([0, 1]), ready=computed)
    computed.set_result(None)
    assert receiver.wait(60) is kvbus.KVPoll.Success
    assert torch.equal(torch.stack(target.tensors())[:, [2, 0]], own[:, :2])
    assert target.aux[0][0].view("i8").tolist() == [4, 5, 6, 7]
