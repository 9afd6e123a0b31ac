"""The real model, and torch's tensors."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import huggingface_hub
import pytest

import kvbus
from kvbus import control
from kvbus.cli import demo
from kvbus.services.workers import model
from kvbus.services.workers.single import SingleWorker
from kvbus.tools.local.child import Child
from tests.support.command import kvbus as run
from tests.support.command import refused
from tests.support.served import Site

pytestmark = [pytest.mark.long, pytest.mark.xdist_group("model")]


@pytest.fixture(autouse=True)
def _one_thread(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # other tests are running beside these


def test_the_demo_matches_plain_generate():
    options = ["--transport", "tcp", "--prefill-page-size", "7"]  # test-install runs the defaults
    prompt = ["--prompt", "What is the capital of France?", "--max-tokens", "16"]
    output = run("demo", "--verify", *prompt, *options)
    assert "Paris" in output
    assert "tcp, first token by shm" in output
    assert re.search(r"Verified: all \d+ tokens equal", output)
    assert len(set(re.search(r"prefill (\d+), decode (\d+)", output).groups())) == 2


def test_zeroed_kv_does_not_match_and_verification_says_so(fleet, monkeypatch):
    options = {"model": demo.MODEL, "pool_tokens": 64, "chunk_tokens": 16, **fleet.options}
    with Child("d0", demo._WORKER, {"role": "decode", "name": "d0", "options": options}) as decode:
        prefill = SingleWorker("prefill", "p0", options)
        fleet.callback(prefill.close)
        decode.ready()
        reference = prefill.reference(demo.PROMPT, 8)

        def answer(room):
            lines = prefill.prefill(room, demo.PROMPT, 8)
            decode.begin("decode", room, "p0", next(lines).num_tokens, 8)
            list(lines)
            return [piece["token"] for piece in decode.items()]

        def store_zeros(cache, pool, *_):
            for kv in pool.kv:
                kv.fill(0)

        assert answer(1) == reference
        monkeypatch.setattr(prefill.worker.model, "store", store_zeros)
        zeroed = answer(2)
    assert zeroed[0] == reference[0]  # the first token comes by aux
    with pytest.raises(kvbus.KVBusError, match="differs from plain generate"):
        demo._compare(zeroed, reference)


def test_a_real_model_serves_through_the_gateway_and_takes_new_weights(nats):
    with Site(nats.url) as site:
        site.start("p0", "d0", model=demo.MODEL, chunk_tokens=16, pool_tokens=1024)
        client, name = site.client(), "model.norm.weight"

        def ask(country, **options):
            messages = [{"role": "user", "content": f"What is the capital of {country}?"}]
            options = {"model": demo.MODEL, "max_tokens": 8, "temperature": 0, **options}
            return client.chat.completions.create(messages=messages, **options).choices[0].message

        with ThreadPoolExecutor() as threads:
            france, italy = threads.map(ask, ["France", "Italy"])
        assert ("Paris" in france.content, "Rome" in italy.content) == (True, True)
        assert ask("Peru", temperature=2, seed=1) == ask("Peru", temperature=2, seed=1)

        original = site.send("p0", control.CheckWeights())["checksum"]
        norm = site.control.send("p0", control.GetWeight(name)).replies[0].value_as(control.Tensor)
        flipped = control.UpdateWeights(tensors={name: control.Tensor.of(-norm.numpy())})
        for worker in site.workers:
            site.send(worker, flipped)
        assert "Paris" not in ask("France").content
        folder = Path(huggingface_hub.try_to_load_from_cache(demo.MODEL, "config.json")).parent
        site.send("p0", control.UpdateWeights(str(folder)))
        assert site.send("p0", control.CheckWeights(original))["version"] == "2"


def test_a_real_chat_reuses_its_turns_and_a_moved_answer_is_an_undisturbed_one(nats):
    with Site(nats.url) as site:
        site.start("p0", "d0", model=demo.MODEL, pool_tokens=1024)
        site.add("d1", model=demo.MODEL, pool_tokens=1024, page_size=5)
        create, messages, before = site.client().chat.completions.create, [], 0
        options = {"model": demo.MODEL, "temperature": 0, "messages": messages}
        for country in [
            "France",
            "Italy",
            "Peru",
            "Japan",
            "Egypt",
            "Spain",
            "Chile",
            "Kenya",
            "Cuba",
            "Iran",
        ]:
            messages.append({"role": "user", "content": f"What is the capital of {country}?"})
            answer = create(**options, max_tokens=6)
            messages.append({"role": "assistant", "content": answer.choices[0].message.content})
            assert before - answer.usage.prompt_tokens_details.cached_tokens <= 16
            before = answer.usage.total_tokens
            site.send("p0", control.Flush())  # so that all of it has to come from decode

        messages.append({"role": "user", "content": "Tell me about the first of those cities."})
        stream = create(**options, max_tokens=24, stream=True)
        text = next(stream).choices[0].delta.content
        [holder] = [name for name in ("d0", "d1") if site.load(name, "requests")["running"]]
        site.send(holder, control.Drain(migrate=True))
        text += "".join(chunk.choices[0].delta.content for chunk in stream)
        assert site.load(holder, "reuse")["migration sent"]["success"] == 1
        assert (
            text
            == create(**options, max_tokens=24, extra_body={"cache_salt": "anew"})
            .choices[0]
            .message.content
        )


def test_a_folder_that_holds_no_model_is_named(tmp_path):
    with pytest.raises(kvbus.KVBusError, match=f"can't load model '{tmp_path}' from that folder"):
        model.load(str(tmp_path))


def test_a_prompt_longer_than_the_pool_is_refused():
    sentence = refused(
        "demo", "--model", "synthetic", "--prompt", "word " * 100, "--pool-tokens", "64"
    )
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
