"""kvbus.integrations.loading, with loaders in the styles of the engines'."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import kvbus
from kvbus.weights import Offer, Source

pytestmark = [pytest.mark.long, pytest.mark.xdist_group("weights-loading")]


@pytest.fixture(scope="module", autouse=True)
def _imports():
    global torch, Update
    import torch

    from kvbus.integrations.loading import Update


def drawn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).bfloat16()


def model_of(load, **shapes):
    """`load(model, name, tensor)` is called for each tensor."""
    model = torch.nn.Module()
    for name, shape in shapes.items():
        setattr(model, name, torch.nn.Parameter(torch.full(shape, 7.0), requires_grad=False))

    def load_weights(tensors):
        for name, tensor in tensors:
            load(model, name, tensor)

    model.load_weights = load_weights
    return model


def untouched(model):
    return all((parameter == 7).all() for parameter in model.parameters())


@pytest.fixture
def source_of(fleet):
    """A Source, whose `fetched` counts the values that it has returned."""

    def start(tensors, **options):
        fleet.enter_context(Offer("step", tensors, **options, **fleet.options))
        source = fleet.enter_context(Source("step", **options, **fleet.options))
        fetch_slices, source.fetched = source.fetch_slices, 0

        def counting(*args, **kwargs):
            parts = fetch_slices(*args, **kwargs)
            source.fetched += sum(part.numel() for part in parts)
            return parts

        source.fetch_slices = counting
        return source

    return start


def on_a_thread(work):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(work).result()


def padded(model, w):
    model.p[:3].data.copy_(w.narrow(0, 5, 3))
    model.p[3:].data.fill_(0)


def fused(model, w):
    for number, part in enumerate(w.split(4)):
        model.p.data.narrow(0, 2 * number, 2).copy_(part.chunk(2)[1])


def through_a_buffer(model, w):
    buffer = torch.zeros(4, 12)
    buffer[:2] = w[6:]
    model.p.data.copy_(buffer)


def changed_in_place(model, w):
    w[4:6] *= 2
    model.p.data.copy_(w[4:])


def stored(model, w):
    model.stored = w
    model.p.data.copy_(w[4:])


def replaced(model, w):
    model.p.data = w[4:].float()


# A loader of an [8, 12] tensor, the shape of its parameter, and how many values it must fetch.
LOADERS = {
    "rows": (lambda m, w: m.p.data.copy_(w.narrow(0, 4, 4)), (4, 12), 48),
    "columns": (lambda m, w: m.p.data.copy_(w.narrow(1, 6, 6)), (8, 6), 48),
    "transposed": (lambda m, w: m.p.data.copy_(w.t()[3:6, 2:].contiguous()), (3, 6), 18),
    "heads": (lambda m, w: m.p.data.copy_(w.view(2, 4, 3, 4)[1, :, 1:]), (4, 2, 4), 32),
    "every other": (lambda m, w: m.p.data.copy_(w[2:4, 1::2]), (2, 6), 22),
    "across rows": (lambda m, w: m.p.data.copy_(w.reshape(-1)[30:50]), (20,), 36),
    "converted": (lambda m, w: m.p.data.copy_(w[:2].to(torch.float64) + 1), (2, 12), 24),
    "joined": (lambda m, w: m.p.data.copy_(torch.cat([w[6:], w[:1]])), (3, 12), 36),
    "one value": (lambda m, w: m.p.data.fill_(w[3, 3].item()), (1,), 1),
    "padded": (padded, (4, 12), 36),
    "fused": (fused, (4, 12), 48),
    "through a buffer": (through_a_buffer, (4, 12), 24),
    "on a thread": (lambda m, w: on_a_thread(lambda: m.p.data.copy_(w[:, 6:] * 2)), (8, 6), 48),
    "converted first": (lambda m, w: m.p.data.copy_(w.float()[4:]), (4, 12), 96),
    "as bytes": (lambda m, w: m.p.data.copy_(w.view(torch.uint8)[4:]), (4, 24), 96),
    "changed in place": (changed_in_place, (4, 12), 96),
    "stored": (stored, (4, 12), 96),
    "replaced": (replaced, (4, 12), 96),
    "by NumPy": (lambda m, w: m.p.data.copy_(torch.tensor(w[4:].float().numpy())), (4, 12), 96),
    "a buffer on a thread": (lambda m, w: on_a_thread(lambda: through_a_buffer(m, w)), (4, 12), 96),
}


@pytest.mark.parametrize("mode", ["plain", "inference"])
@pytest.mark.parametrize("style", LOADERS)
def test_a_loader_gets_what_it_would_from_whole_tensors(source_of, style, mode):
    load, shape, values = LOADERS[style]
    model, expected = (model_of(lambda m, _, w: load(m, w), p=shape) for _ in range(2))
    expected.load_weights([("w", drawn(8, 12))])
    source = source_of({"w": drawn(8, 12)})
    other_rank = None, {"w": {((0, 8), (0, 12))}}
    with torch.inference_mode() if mode == "inference" else contextlib.nullcontext():
        update = Update(source, model, gather=lambda own: [own, other_rank])
        update.fetch()
        assert untouched(model)
        assert not hasattr(model, "stored")
        update.apply()
    assert torch.equal(model.p, expected.p)
    assert source.fetched == values


def sharded(rank):
    """Like SGLang's, it passes over a name that it does not know."""

    def load(model, name, tensor):
        if name == "strict":
            raise KeyError(name)
        if (parameter := getattr(model, name, None)) is not None:
            parameter.data.copy_(tensor.narrow(0, 2 * rank, 2))

    return model_of(load, a=(2, 3), b=(2, 3))


def on_both_ranks(source, models):
    """Each rank's Update or error, with a `gather` that really waits for the other."""
    gathered, barrier = [], threading.Barrier(2, timeout=30)

    def gather(own):
        gathered.append(own)
        barrier.wait()
        return gathered

    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(Update, source, model, gather=gather) for model in models]
    return [future.exception() or future.result() for future in futures]


def test_two_ranks_fetch_each_value_once_and_no_skipped_tensor(source_of):
    source = source_of({"a": drawn(4, 3), "lm_head.weight": drawn(50, 3)})
    models = [sharded(0), sharded(1)]
    for update in on_both_ranks(source, models):
        with pytest.raises(kvbus.UsageError, match="nothing to apply"):
            update.apply()
        update.fetch()
        update.apply()
    assert torch.equal(torch.cat([model.a for model in models]), drawn(4, 3).float())
    assert source.fetched == 12


@pytest.mark.parametrize(
    ("name", "shape", "words"),
    [
        ("c", (4, 3), "no place for 'c'"),
        ("strict", (4, 3), "'strict', of shape (4, 3) (KeyError"),
        ("b", (4, 5), "'b', of shape (4, 5)"),
        ("b", (3, 3), "'b', of shape (3, 3)"),  # which only rank 1 notices
        ("b", (6, 3), "'b' has shape (6, 3), and the model takes 12 values"),
    ],
)
def test_a_wrong_name_or_shape_fails_every_rank_before_any_change(source_of, name, shape, words):
    models = [sharded(0), sharded(1)]
    for error in on_both_ranks(source_of({"a": drawn(4, 3), name: drawn(*shape)}), models):
        assert isinstance(error, kvbus.UsageError)
        assert words in str(error)
    assert all(map(untouched, models))


def test_a_read_that_the_dry_run_missed_raises_and_makes_nothing_up(source_of):
    model = model_of(lambda m, _, w: m.p.data.copy_(w[1] if w[0, 0] == 1 else w[2]), p=(2,))
    other_rank = None, {"w": {((0, 3), (0, 2))}}
    update = Update(source_of({"w": drawn(3, 2)}), model, gather=lambda own: [own, other_rank])
    update.fetch()
    with pytest.raises(kvbus.KVBusError, match="a part of 'w' that it did not"):
        update.apply()
    assert untouched(model)


def test_another_instances_parameters_are_copied_as_they_are(source_of):
    sender = model_of(None, a=(2, 3), b=(2, 3))
    sender.b.data = drawn(2, 3).float()
    source = source_of(sender.named_parameters(), format="engine tp2")
    with pytest.raises(kvbus.UsageError, match=r"differ: 'b' is .*\(2, 4\).* here, and .*\(2, 3\)"):
        Update(source, model_of(None, a=(2, 3), b=(2, 4)))
    update = Update(source, model := sharded(1))
    update.fetch()
    update.apply()
    assert torch.equal(model.b, sender.b)
