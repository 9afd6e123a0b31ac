import json

import numpy as np
import pytest
from safetensors.numpy import save_file

import kvbus


def weights(seed=0):
    rng = np.random.default_rng(seed)
    return {f"layers.{n}.weight": rng.random((40, 100), np.float32) for n in range(4)}


@pytest.fixture
def of(tmp_path_factory):
    def fingerprint(*shards, **files):
        folder = tmp_path_factory.mktemp("weights [1]")
        for number, shard in enumerate(shards):
            save_file(shard, folder / f"{number}.safetensors", {"saved in": str(folder)})
        for name, settings in files.items():
            (folder / f"{name}.json").write_text(json.dumps(settings))
        return kvbus.fingerprint(folder)

    return fingerprint


def test_it_depends_on_the_tensors_and_not_on_the_files(of):
    whole = weights()
    assert of(whole) == of(*({name: whole[name]} for name in reversed(whole)))
    tuned = [{**whole, name: weights(1)[name]} for name in whole]
    assert len({of(each) for each in (whole, *tuned)}) == 5


def test_a_loras_scale_counts_and_its_other_settings_do_not(of):
    settings = [{"lora_alpha": 8}, {"lora_alpha": 8.0, "revision": "b"}, {"lora_alpha": 16}]
    first, same, other = (of(weights(), adapter_config=each) for each in settings)
    assert first == same != other


@pytest.mark.parametrize("content", [None, b"", b"version https://git-lfs", bytes(8) + b"{}"])
def test_a_folder_without_weights_is_named(tmp_path, content):
    if content is not None:
        (tmp_path / "model.safetensors").write_bytes(content)
    with pytest.raises(kvbus.UsageError, match=f"can't fingerprint '{tmp_path}'"):
        kvbus.fingerprint(tmp_path)
