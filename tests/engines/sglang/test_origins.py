"""Real servers never take the KV of another model, LoRA or prompt. And LoRAs and retractions work.

The two servers load their own copies of each folder, as on two hosts.
"""

import shutil

import pytest

from tests.engines.servers import RequestFailed, running
from tests.engines.sglang import servers, tiny
from tests.engines.sglang.servers import Pair, Site
from tests.engines.sglang.tiny import Tiny, log_probs, same

LORA = "--enable-lora --lora-backend torch_native --lora-paths"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("origins")


@pytest.fixture(scope="module")
def model(folder):
    return Tiny(folder / "model")


@pytest.fixture(scope="module")
def trio(real_servers, nats, folder, model):
    first, second = tiny.lora(folder / "first", 1), tiny.lora(folder / "second", 2)
    copy = shutil.copytree(first, folder / "copy")
    here = Site(nats.url, model=model.folder, TEST_LORA="1")
    there = Site(nats.url, model=shutil.copytree(model.folder, folder / "there"), TEST_LORA="1")
    prefill = here.prefill("prefill-lora", f"{LORA} shared={first} clashing={first}")
    decode = there.decode("decode-lora", f"{LORA} shared={copy} clashing={second}")
    single = here.single("single-lora", f"{LORA} shared={first}")
    with running(prefill, decode, single):
        yield Pair(there, prefill, decode), single


def assert_refused(cause, calls):
    for call in calls:
        with pytest.raises(RequestFailed, match=f"{cause} differs in room"):
            call.text()


def test_a_lora_gives_a_single_servers_log_probs(trio, model):
    pair, single = trio
    expected = log_probs(single, model.prompt(1), lora_path="shared")
    assert log_probs(pair, model.prompt(1), lora_path="shared") == same(expected)
    assert log_probs(pair, model.prompt(1)) != same(expected)
    with pair.site.switched_on("zero"):
        assert log_probs(pair, model.prompt(1), lora_path="shared") != same(expected)


def test_two_loras_of_one_name_are_refused_until_they_are_the_same(trio, model, folder):
    pair, single = trio
    assert_refused("adapter", pair.post(model.prompt(2), lora_path="clashing"))
    pair.decode.admin("/unload_lora_adapter", lora_name="clashing")
    loaded = shutil.copytree(folder / "first", folder / "loaded")
    pair.decode.admin("/load_lora_adapter", lora_name="clashing", lora_path=str(loaded))
    shutil.rmtree(loaded)  # no request reads it
    expected = log_probs(single, model.prompt(2), lora_path="shared")
    assert log_probs(pair, model.prompt(2), lora_path="clashing") == same(expected)


def test_two_prompts_of_one_length_are_refused(trio):
    pair, _ = trio
    room = {"bootstrap_host": "127.0.0.1", "bootstrap_port": pair.bootstrap_port}
    room["bootstrap_room"] = servers.new_room()
    prompts = {pair.prefill: [5, 6, 7], pair.decode: [5, 6, 8]}
    calls = [
        server.post("/generate", servers.greedy(ids, **room)) for server, ids in prompts.items()
    ]
    assert_refused("prompt", calls)
    pair.wait_until_no_pages_are_held()


@pytest.mark.parametrize("more", [{}, {"lora_path": "shared", "cache_salt": "a"}], ids=str)
def test_a_retracted_request_is_computed_again_and_goes_on(trio, model, more):
    pair, single = trio
    before, prompt = pair.prefill.metric("num_requests_total"), model.prompt(3)[:50]
    answer = pair.generate_across_a_retraction(prompt, 400, **more)
    sampling = {"temperature": 0, "max_new_tokens": 400, "ignore_eos": True}
    expected = single.generate(prompt, sampling_params=sampling, **more)
    assert answer["output_ids"] == expected["output_ids"]
    assert pair.prefill.metric("num_requests_total") == before + 2
    pair.wait_until_no_pages_are_held()


def test_two_fine_tunes_are_refused_until_both_sides_have_loaded_the_new_one(trio, model, folder):
    def load(server, path):
        assert server.admin("/update_weights_from_disk", model_path=str(path)).json()["success"]

    pair, _ = trio
    tuned = Tiny(folder / "tuned", seed=1)
    assert model.agrees_with(pair, 4)
    load(pair.decode, tuned.folder)
    assert_refused("weights_version", pair.post(model.prompt(4)))
    load(pair.prefill, tuned.folder)
    assert tuned.agrees_with(pair, 4)
    Tiny(tuned.folder)  # a trainer writes over its checkpoint
    load(pair.prefill, tuned.folder)
    assert_refused("weights_version", pair.post(model.prompt(4)))
    load(pair.decode, model.folder)
    assert model.agrees_with(pair, 4)
