"""Whose KV a real server takes: an older connector's, and never another model's or LoRA's.

The model has sliding and full layers, which the older connector keeps as one group.
"""

import peft
import pytest
import torch

from tests.engines.servers import RequestFailed, ends_of, program, running
from tests.engines.vllm import tiny
from tests.engines.vllm.deployment import NO_WORKER_PROCESS, with_kvbus
from tests.release import trees

ROLES = ("kv_producer", "kv_consumer")
LORA = ("--enable-lora", "--max-lora-rank", 8)
ADMIN = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("weights")
    for seed, name in enumerate(("model", "fine-tune")):
        tiny.build("Gemma3", seed).save_pretrained(root / name)
    return root


def save_lora(folder, seed):
    model = tiny.build("Gemma3")
    torch.manual_seed(seed)
    config = peft.LoraConfig(r=8, target_modules=["k_proj", "v_proj"], init_lora_weights=False)
    peft.get_peft_model(model, config).save_pretrained(folder)


@pytest.fixture(scope="module")
def todays(real_servers, nats, folders):
    options = {"model": folders / "model", "env": {**NO_WORKER_PROCESS, **ADMIN}}
    servers = [with_kvbus(f"new-{r}", r, nats, *tiny.FLAGS, *LORA, **options) for r in ROLES]
    with running(*servers):
        yield servers


@pytest.mark.parametrize("commit", trees.RELEASED)
def test_a_released_connector_pairs_both_ways(todays, nats, folders, commit):
    env = {**NO_WORKER_PROCESS, "PYTHONPATH": str(trees.released(commit))}
    olds = [
        with_kvbus(f"{commit}-{role}", role, nats, *tiny.FLAGS, model=folders / "model", env=env)
        for role in ROLES
    ]
    for old in olds:  # it needs the release that it was written for
        old._command[0] = str(program("vllm", ends_of("vllm")[0]))
    with running(*olds):
        for prefill, decode in ((olds[0], todays[1]), (todays[0], olds[1])):
            tokens, expected = tiny.alone(decode, tiny.prompt(4, 200), **tiny.new_salt())
            assert tiny.handed_off(prefill, decode, tokens, **tiny.new_salt()) == (expected, 201)
    notice = "keeps every token of sliding-window layers"
    assert [notice in server.log() for server in (*olds, *todays)] == [False, False, True, True]


def pairs(servers, **fields):
    tokens, expected = tiny.alone(servers[1], tiny.prompt(5, 70), **tiny.new_salt(), **fields)
    assert tiny.handed_off(*servers, tokens, **tiny.new_salt(), **fields) == (expected, 71)
    return expected[1].expected


def is_refused(servers, differing, **fields):
    before = servers[1].log().count(f"{differing} differs in room")
    with pytest.raises(RequestFailed, match="500"):
        tiny.handed_off(*servers, tiny.prompt(5, 70), **tiny.new_salt(), **fields)
    assert servers[1].log().count(f"{differing} differs in room") > before


def test_a_lora_is_known_by_what_it_holds(todays, folders):
    def load(server, folder):
        server.post("/v1/load_lora_adapter", {"lora_name": "a", "lora_path": str(folder)}).text()

    def load_again(server, folder):
        server.post("/v1/unload_lora_adapter", {"lora_name": "a"}).text()
        load(server, folder)

    prefill, decode = todays
    for server in todays:
        save_lora(folders / server.name, seed=1)
        load(server, folders / server.name)
    first = pairs(todays, model="a")

    save_lora(folders / prefill.name, seed=2)
    pairs(todays, model="a")  # prefill has not read that yet
    load_again(prefill, folders / prefill.name)
    is_refused(todays, "adapter", model="a")
    load_again(decode, folders / prefill.name)
    assert pairs(todays, model="a") != pytest.approx(first, abs=0.02)


def test_reloaded_weights_are_another_model(todays, folders):
    def reload(server, name):
        call = {"method": "reload_weights", "kwargs": {"weights_path": str(folders / name)}}
        server.post("/collective_rpc", call).text()

    first = pairs(todays)
    reload(todays[0], "fine-tune")
    is_refused(todays, "model")
    reload(todays[1], "fine-tune")
    assert pairs(todays) != pytest.approx(first, abs=0.02)
    for server in todays:
        reload(server, "model")
