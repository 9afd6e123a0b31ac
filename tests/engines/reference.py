"""Greedy text from plain transformers, for a test that can't afford a third server."""

import functools

from tests.engines.servers import MODEL


def complete(prompt, max_tokens=16):
    tokenizer, model = _load()
    inputs = tokenizer(prompt, return_tensors="pt")
    tokens = model.generate(**inputs, max_new_tokens=max_tokens, do_sample=False)
    return tokenizer.decode(tokens[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)


@functools.cache
def _load():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    return AutoTokenizer.from_pretrained(MODEL), model
