"""Tiny models and LoRAs with random weights, which real servers load in a moment."""

import json

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from tests.engines import prompts
from tests.engines.servers import MODEL

WIDTH, LAYERS, LORA_RANK = 128, 3, 8


class Tiny:
    def __init__(self, folder, kind=LlamaConfig, seed=0, **fields):
        torch.manual_seed(seed)
        self.folder = folder
        self._tokenizer = AutoTokenizer.from_pretrained(MODEL)
        config = kind(
            vocab_size=len(self._tokenizer),
            hidden_size=WIDTH,
            intermediate_size=WIDTH,
            num_hidden_layers=LAYERS,
            num_attention_heads=4,
            initializer_range=0.1,  # large enough for the prompt to matter
            **fields,
        )
        self._model = AutoModelForCausalLM.from_config(config).eval()
        self._model.save_pretrained(folder)
        self._tokenizer.save_pretrained(folder)

    def prompt(self, seed):
        return self._tokenizer.encode(prompts.story(seed))

    def learn(self, messages, answer):
        """Train it until it gives this answer to this chat."""
        text = self._tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True
        )
        prompt = self._tokenizer.encode(text)
        wanted = torch.tensor([*self._tokenizer.encode(answer), self._tokenizer.eos_token_id])
        tokens = torch.tensor([prompt + wanted[:-1].tolist()])
        optimizer = torch.optim.Adam(self._model.parameters(), lr=3e-3, fused=True)
        while True:
            logits = self._model(tokens, logits_to_keep=len(wanted)).logits[0]
            losses = torch.nn.functional.cross_entropy(logits, wanted, reduction="none")
            if losses.max() < 0.5:
                break
            optimizer.zero_grad()
            losses.mean().backward()
            optimizer.step()
        self._model.save_pretrained(self.folder)

    def agrees_with(self, pair, seed):
        tokens = self.prompt(seed)
        output = self._model.generate(torch.tensor([tokens]), max_new_tokens=8, do_sample=False)
        return pair.generate(tokens, 8)["output_ids"] == output[0, len(tokens) :].tolist()


def lora(folder, seed):
    """In peft's format, for a `Tiny` Llama with 4 KV heads."""
    torch.manual_seed(seed)
    modules = ["q_proj", "k_proj", "v_proj"]
    shapes = {"lora_A": (LORA_RANK, WIDTH), "lora_B": (WIDTH, LORA_RANK)}
    tensors = {
        f"base_model.model.model.layers.{layer}.self_attn.{module}.{half}.weight": (
            0.1 * torch.randn(shape)
        )
        for layer in range(LAYERS)
        for module in modules
        for half, shape in shapes.items()
    }
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": LORA_RANK, "lora_alpha": 16, "target_modules": modules}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def log_probs(server, prompt, **more):
    """The three likeliest at each of four steps."""
    answer = server.generate(prompt, 4, return_logprob=True, top_logprobs_num=3, **more)
    values = [value for step in answer["meta_info"]["output_top_logprobs"] for value, *_ in step]
    assert len(values) == 12
    return values


def same(values):
    return pytest.approx(values, abs=1e-3)
