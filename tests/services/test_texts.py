"""The workers' answers with tokenizers and rotations that depend on more than the token."""

import pytest

from kvbus.services.serving.jobs import DecodeJob, PrefillJob, Refusal
from kvbus.services.workers import model
from kvbus.services.workers.answer import Answer, tail_of
from kvbus.services.workers.single import SingleWorker

pytestmark = pytest.mark.long

PIECES = ["<unk>", "<s>", "▁", "▁the", "▁warm", "▁sun", *(f"<0x{n:02X}>" for n in range(256))]
SNOWMAN = [f"<0x{byte:02X}>" for byte in "☃".encode()]


def saved(folder, **fields):
    """A tiny Llama, whose tokenizer works as Llama 2's: spaces are ▁, and other text is bytes."""
    import tokenizers
    import transformers
    from tokenizers import decoders

    vocabulary = {piece: number for number, piece in enumerate(PIECES)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>")
    fast.save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(
        vocab_size=len(PIECES), num_attention_heads=2, **sizes, **fields
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(
    ("prompt", "answer", "text"),
    [
        (["<s>", "▁the"], ["▁warm", "▁sun"], " warm sun"),
        (["▁the", "▁"], ["▁warm"], " warm"),
        (["▁the", "<s>"], ["▁warm"], " warm"),
        (["▁the", *SNOWMAN], [*SNOWMAN, "▁sun"], "☃ sun"),
        (["<s>"], ["▁warm"], "warm"),
    ],
)
def test_an_answer_continues_its_prompts_text(tmp_path, prompt, answer, text):
    llama = model.load(saved(tmp_path, eos_token_id=0))
    tail = tail_of(llama, [PIECES.index(piece) for piece in prompt])
    growing = Answer(llama, DecodeJob(1, "p0", len(prompt), len(answer), tail=tail), [])
    assert "".join(growing.add(PIECES.index(piece)).text for piece in answer) == text


def test_longrope_is_refused_past_its_original_context(tmp_path, fleet):
    rope = {"rope_type": "longrope", "original_max_position_embeddings": 32, "factor": 4.0}
    rope |= {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "rope_theta": 1e4}
    folder = saved(tmp_path, rope_parameters=rope, max_position_embeddings=128)
    single = SingleWorker("prefill", "p0", {"model": folder, **fleet.options})
    try:
        with pytest.raises(Refusal, match="don't fit in the model's context of 32"):
            next(single._lines(single.worker.prefill(PrefillJob(1, [3] * 30, max_tokens=3))))
    finally:
        single.close()
