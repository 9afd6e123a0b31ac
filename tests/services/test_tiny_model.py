"""LoRAs, weights, sessions and profiles on one pair of workers, with a tiny random Llama.

Each answer is compared with what transformers or peft generates in this process.
"""

import json
import re
import signal
from pathlib import Path

import openai
import pytest

from kvbus import control, weights
from kvbus.tools.local.child import Child
from tests.support.host import PATIENCE_S, until
from tests.support.served import Site

pytestmark = [pytest.mark.long, pytest.mark.xdist_group("tiny-model")]

PROMPT = [5, 9, 17, 33, 2, 41, 8]
TOKENS = 12


class Tiny:
    """Folders of two models, "base" and "next", and of LoRAs for the first."""

    def __init__(self, root):
        import tokenizers
        import torch
        import transformers

        self.root = root
        words = tokenizers.models.WordLevel({f"w{n}": n for n in range(64)}, "w0")
        tokenizer = tokenizers.Tokenizer(words)
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
        rest = {"initializer_range": 0.5, "tie_word_embeddings": True, "eos_token_id": None}
        config = transformers.LlamaConfig(vocab_size=64, **sizes, **heads, **rest)
        for seed, name in enumerate(["base", "next"]):
            torch.manual_seed(seed)
            transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(root / name)
            transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(
                root / name
            )
        self.model().save_pretrained(root / "base")  # in float32, which is loaded with no copy
        self.save_lora("a", target_modules=["q_proj", "v_proj"], lora_dropout=0.5)
        self.save_lora("b", target_modules=["k_proj", "down_proj"], r=2, use_rslora=True)
        self.save_lora("c", target_modules="all-linear")

    def save_lora(self, name, **options):
        import peft

        config = peft.LoraConfig(**{"lora_alpha": 64, "init_lora_weights": False, **options})
        peft.get_peft_model(self.model(), config).save_pretrained(self.root / name)
        return self.path(name)

    def path(self, name):
        return str(self.root / name)

    def model(self, name="base", lora=None):
        import peft
        import transformers

        model = transformers.AutoModelForCausalLM.from_pretrained(self.path(name), dtype="float32")
        return peft.PeftModel.from_pretrained(model, self.path(lora)).eval() if lora else model

    def text(self, name="base", lora=None, prompt=PROMPT):
        import torch

        generate = self.model(name, lora).generate
        output = generate(input_ids=torch.tensor([prompt]), max_new_tokens=TOKENS, do_sample=False)
        return "".join(f" w{token}" for token in output[0, len(prompt) :].tolist())


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return Tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="module")
def pair(nats, tiny):
    with Site(nats.url) as site:
        site.env["GLOO_SOCKET_IFNAME"] = "lo"
        yield site.start("p0", "d0", model=tiny.path("base"), pool_tokens=512, max_loras=2)


@pytest.fixture
def site(pair, tiny):
    """The pair, which gets its weights back and loses its LoRAs after each test."""
    before = pair.send("p0", control.CheckWeights())
    yield pair
    if any(pair.send(name, control.CheckWeights()) != before for name in pair.workers):
        both(pair, control.UpdateWeights(tiny.path("base"), version=f"after {before['version']}"))
    for name in pair.load("p0", "loras"):
        both(pair, control.UnloadLora(name))


@pytest.fixture
def ask(site, tiny):
    client = site.client()

    def complete(model=None, prompt=PROMPT, **extra):
        options = {"prompt": prompt, "max_tokens": TOKENS, "temperature": 0, "extra_body": extra}
        site.gateway.wait_until_ready()
        return (
            client.completions.create(model=model or tiny.path("base"), **options).choices[0].text
        )

    return complete


def both(site, command):
    return [site.send(name, command) for name in site.workers]


def refusal(site, command, name="p0"):
    result = site.control.send(name, command, PATIENCE_S)
    assert not result.ok
    return result.message


def test_samples_that_share_a_prefill_are_those_that_each_would_be_alone(site, tiny):
    asked = {
        "model": tiny.path("base"),
        "prompt": PROMPT * 5,
        "max_tokens": TOKENS,
        "temperature": 2,
    }
    create = site.client().completions.create
    shared = [choice.text for choice in create(**asked, n=3, seed=7).choices]
    assert shared == [create(**asked, seed=seed).choices[0].text for seed in (7, 8, 9)]
    assert len({text.split()[0] for text in shared}) > 1  # each drew its own first token


def test_a_sampled_answer_is_the_same_after_a_move_and_a_resume(nats, tiny):
    with Site(nats.url) as site:
        site.start("p0", "d0", model=tiny.path("base"), pool_tokens=512)
        asked = {"model": tiny.path("base"), "prompt": PROMPT, "max_tokens": 40, "temperature": 2}
        create = site.client().completions.create
        undisturbed = create(**asked, seed=3).choices[0].text
        site.send("d0", control.SlowDown(3600))
        stream = create(**asked, seed=3, stream=True)
        site.add("d1", model=tiny.path("base"), pool_tokens=512, page_size=3)
        site.send("d1", control.SlowDown(3600))
        site.send("d0", control.Drain(migrate=True))
        text = "".join(next(stream).choices[0].text for _ in range(2))
        site.send("d0", control.SlowDown(0))
        site.send("d0", control.Resume())
        site.workers["d1"].process.kill()
        assert text + "".join(chunk.choices[0].text for chunk in stream) == undisturbed
        assert undisturbed != create(**asked, seed=4).choices[0].text


def test_interleaved_requests_each_get_their_loras_text_through_evictions(site, tiny, ask, threads):
    import safetensors.numpy

    both(site, control.LoadLora("a", tiny.path("a"), pinned=True))
    both(site, control.LoadLora("b", tiny.path("b")))
    arrays = safetensors.numpy.load_file(tiny.root / "c" / "adapter_model.safetensors")
    config = json.loads((tiny.root / "c" / "adapter_config.json").read_text())
    tensors = {name: control.Tensor.of(array) for name, array in arrays.items()}
    both(site, control.LoadLora("c", tensors=tensors, config=config))

    def loaded():
        return [name for name, lora in site.load("d0", "loras").items() if lora["loaded"]]

    expected = {name: tiny.text(lora=name) for name in (None, "a", "b", "c")}
    assert (len(set(expected.values())), loaded()) == (4, ["a", "c"])
    assert (ask("b"), loaded()) == (expected["b"], ["a", "b"])
    both(site, control.SlowDown(0.01))
    names = [None, "a", "b"] * 3
    assert list(threads.map(ask, names)) == [expected[name] for name in names]
    both(site, control.SlowDown(0))
    assert ask("c") == expected["c"]

    both(site, control.UpdateWeights(tiny.path("next"), version="under LoRAs"))
    assert ask("a") == tiny.text("next", "a")
    both(site, control.UnloadLora("a"))
    with weights.Offer("c", arrays, **site.options):
        both(site, control.LoadLora("a", source="c", config=config))
    assert (ask("a"), ask()) == (tiny.text("next", "c"), tiny.text("next"))


def test_a_lora_that_does_not_fit_changes_nothing(site, tiny, ask):
    import safetensors.numpy

    arrays = safetensors.numpy.load_file(tiny.root / "a" / "adapter_model.safetensors")
    config = json.loads((tiny.root / "a" / "adapter_config.json").read_text())
    first = next(iter(arrays))

    def broken(changed, **settings):
        tensors = {
            k: control.Tensor.of(v) for k, v in {**arrays, **changed}.items() if v is not None
        }
        return control.LoadLora("bad", tensors=tensors, config={**config, **settings})

    for command, words in [
        (broken({first: arrays[first][:, :5]}), "size mismatch"),
        (broken({first: None}), "it has no 'model.layers.0"),
        (broken({first.replace(".0.", ".7."): arrays[first]}), "no place for 'model.layers.7"),
        (broken({}, target_modules=["nothing"]), "not found in the base model"),
        (broken({}, lora_dropout="0.1"), "does not fit the model"),
        (broken({first: arrays[first] * float("nan")}), "holds a NaN"),
        (broken({}, init_lora_weights="pissa"), "`init_lora_weights`"),
        (broken({"base_model.model.model.norm.weight": arrays[first][0]}), "norm.weight"),
        (control.LoadLora("bad", tiny.path("next")), "can't read a peft LoRA"),
    ]:
        assert words in refusal(site, command)
    assert (site.load("p0", "loras"), ask()) == ({}, tiny.text())


def test_weights_come_from_a_trainers_offer_and_from_another_worker(site, tiny, ask):
    state = tiny.model("next").bfloat16().state_dict()  # with the tied head under both names
    wrong = {**state, "model.norm.weight": state["model.norm.weight"][1:]}
    with weights.Offer("wrong", wrong, **site.options):
        assert "'model.norm.weight' has shape" in refusal(
            site, control.UpdateWeights(source="wrong")
        )
    untied = {**state, "lm_head.weight": -state["lm_head.weight"]}
    with weights.Offer("untied", untied, **site.options):
        assert "the two differ" in refusal(site, control.UpdateWeights(source="untied"))
    assert "nobody offers" in refusal(site, control.UpdateWeights(source="step 1"))
    assert ask() == tiny.text()
    with weights.Offer("step 1", state, **site.options):
        site.send("p0", control.UpdateWeights(source="step 1", version="step 1"))
    site.send("p0", control.SendWeights(to="d0"))
    assert site.send("d0", control.CheckWeights())["version"] == "step 1"
    assert ask() == tiny.text("next") != tiny.text()


def test_writing_over_the_checkpoint_leaves_the_served_weights(site, tiny):
    before, file = site.send("p0", control.CheckWeights()), tiny.root / "base" / "model.safetensors"
    saved = file.read_bytes()
    file.write_bytes(bytes(len(saved)))
    try:
        assert site.send("p0", control.CheckWeights()) == before
        assert "can't load model" in refusal(site, control.UpdateWeights(tiny.path("base")))
    finally:
        file.write_bytes(saved)


def test_weights_come_from_a_real_gloo_trainer(site, tiny, ask):
    kind = "tests.services.trainer:GlooTrainer"
    with Child("trainer", kind, {"folder": tiny.path("next")}) as trainer:
        trainer.ready()
        port, names, dtypes, shapes = trainer.call("describe")

        def together(step, command):
            trainer.begin(*step)
            ranks = enumerate(site.workers, 1)
            futures = [site.control.submit(name, command(rank), PATIENCE_S) for rank, name in ranks]
            trainer.result(PATIENCE_S)
            return [future.result() for future in futures]

        def init(rank):
            place = {"rank_offset": rank, "world_size": 3, "group_name": "rl", "backend": "gloo"}
            return control.InitWeightsGroup("127.0.0.1", port, **place)

        def update(names):
            listed = {"names": names, "dtypes": dtypes, "shapes": shapes}
            return control.UpdateWeightsFromGroup(**listed, group_name="rl", version="by gloo")

        assert "nccl needs a GPU" in refusal(
            site, control.InitWeightsGroup("127.0.0.1", port, 1, 3)
        )
        for result in together(["join", "rl", 3], init):
            assert result.ok, result.message
        assert "already" in refusal(site, init(1))
        for result in together(["broadcast"], lambda _: update(["typo", *names[1:]])):
            assert "no weight 'typo'" in result.message
        assert ask() == tiny.text()
        for result in together(["broadcast"], lambda _: update(names)):
            assert result.ok, result.message
        assert ask() == tiny.text("next")

        trainer.signal(signal.SIGKILL)
        late = control.UpdateWeightsFromGroup(
            names=names, dtypes=dtypes, shapes=shapes, group_name="rl"
        )
        assert "can't receive from the weights group 'rl'" in refusal(site, late)
    both(site, control.DestroyWeightsGroup(group_name="rl"))
    assert "in no weights group 'rl'" in refusal(site, late)
    assert ask() == tiny.text("next")


def test_a_snapshot_shows_whether_an_update_restored_every_weight(site, tiny, ask):
    compare = control.CheckWeights(action="compare")
    assert "no snapshot" in refusal(site, compare)
    site.send("p0", control.CheckWeights(action="snapshot"))
    site.send("p0", compare)
    site.send("p0", control.CheckWeights(action="reset"))
    assert site.workers["p0"].get("/readyz")[0] == 503
    state = dict(tiny.model().named_parameters())
    rest = {"model.norm.weight": state.pop("model.norm.weight")}
    with weights.Offer("most", state, **site.options), weights.Offer("rest", rest, **site.options):
        both(site, control.UpdateWeights(source="most", version="most"))
        assert "1 weights differ from the snapshot, as 'model.norm" in refusal(site, compare)
        both(site, control.UpdateWeights(source="rest", version="rest"))
    site.send("p0", compare)
    assert ask() == tiny.text()


def test_released_weights_lie_in_a_file_until_they_are_resumed(site, tiny, ask):
    def parked():
        maps = Path(f"/proc/{site.workers['p0'].process.pid}/maps").read_text()
        return len(re.findall(r"rw-s .*/#\d+ \(deleted\)", maps))

    assert "no CUDA graphs" in refusal(site, control.ReleaseMemory(tags=("cuda_graph",)))
    before = parked()
    both(site, control.ReleaseMemory(tags=("weights",)))
    assert (parked(), site.workers["p0"].get("/readyz")[0]) == (before + 1, 503)
    assert "are released" in refusal(site, control.UpdateWeights(tiny.path("next")))
    both(site, control.ResumeMemory(tags=("weights",)))
    assert (parked(), ask()) == (before, tiny.text())


def test_a_turn_of_a_session_continues_the_last(site, tiny, ask):
    session = site.send("p0", control.OpenSession())
    assert "open already" in refusal(site, control.OpenSession(id=session["id"]))
    first = ask(session_params=session)
    history = [*PROMPT, *(int(word[1:]) for word in first.split())]
    assert first == tiny.text()
    expected = tiny.text(prompt=[*history, 7, 3])
    assert ask(prompt="w7 w3", session_params=session) == expected != tiny.text(prompt=[7, 3])
    site.send("p0", control.CloseSession(id=session["id"]))
    with pytest.raises(openai.NotFoundError, match="no worker has an open session"):
        ask(session_params=session)
    assert "no open session" in refusal(site, control.CloseSession(id=session["id"]))


def test_a_profile_has_the_steps_and_details_that_were_asked_for(site, ask, tmp_path):
    def events(name):
        return json.loads((tmp_path / f"run-{name}.trace.json").read_text())["traceEvents"]

    def steps(name):
        return sorted(e["name"] for e in events(name) if re.fullmatch(r"\w+ step \d+", e["name"]))

    assert "can't profile CUDA" in refusal(site, control.StartProfile(activities=("GPU",)))
    assert "not 'decoed'" in refusal(site, control.StartProfile(profile_stages=("decoed",)))
    options = {"output_dir": str(tmp_path), "profile_prefix": "run", "merge_profiles": True}
    done = {name: site.load(name, "model")["steps"] for name in site.workers}
    site.send("p0", control.StartProfile(**options, record_shapes=True))
    site.send("d0", control.StartProfile(**options, start_step=done["d0"] + 3, num_steps=2))
    ask()
    until((tmp_path / "run-merged.trace.json").exists, "decode's profile to end by itself")
    for name in site.workers:
        result = site.control.send(name, control.StopProfile(), PATIENCE_S)
        assert (result.ok, "run-merged.trace.json" in result.message) == (True, True)
    assert steps("prefill-p0") == [f"prefill step {done['p0'] + 1}"]
    assert steps("decode-d0") == sorted(f"decode step {done['d0'] + n}" for n in (3, 4))
    assert steps("merged") == steps("decode-d0") + steps("prefill-p0")
    for name, shapes in [("prefill-p0", True), ("decode-d0", False)]:
        [linear, *_] = (event for event in events(name) if event["name"] == "aten::linear")
        assert ("Input Dims" in linear["args"]) == shapes
