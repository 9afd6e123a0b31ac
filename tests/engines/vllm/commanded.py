"""Tiny Llamas with random weights, vLLM servers of them, and an operator's calls."""

import functools
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from transformers import LlamaConfig, LlamaForCausalLM

from kvbus import control
from tests.engines.fronted import name_of
from tests.engines.servers import free_port, wait_until
from tests.engines.vllm import tiny
from tests.engines.vllm.deployment import FOR_PREFILL, with_kvbus

CLUSTER = "commanded"  # so that no command for the whole fleet reaches another test's servers
NO_COMPILING = {"TORCHDYNAMO_DISABLE": "1"}  # vLLM would compile its log-probs
PROMPT = tiny.prompt(0, 70)  # two blocks and a part
LIKE_A_GPU = ("--worker-cls", "tests.engines.vllm.like_a_gpu.Worker")


def llama(seed):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
    config = LlamaConfig(vocab_size=tiny.VOCABULARY, initializer_range=0.1, **sizes, **heads)
    return LlamaForCausalLM(config).eval()


def saved(model, folder):
    model.save_pretrained(folder)
    return str(folder)


def answer_of(model, prompt=PROMPT, count=8):
    """Its greedy tokens, and their log-probs."""
    tokens, logprobs = list(prompt), []
    with torch.no_grad():
        for _ in range(count):
            best = model(torch.tensor([tokens])).logits[0, -1].log_softmax(-1).max(-1)
            tokens.append(int(best.indices))
            logprobs.append(float(best.values))
    return tokens[len(prompt) :], pytest.approx(logprobs, abs=2e-3)


def serve(name, kv_role, nats, folder, *flags, env=None, **options):
    flags = (*tiny.FLAGS, "--kv-cache-memory-bytes", 16 << 20, *flags)
    env = {"KVBUS_CLUSTER": CLUSTER, "VLLM_SERVER_DEV_MODE": "1", **NO_COMPILING, **(env or {})}
    return with_kvbus(f"commanded-{name}", kv_role, nats, *flags, model=folder, env=env, **options)


def ticket(prefill, prompt=PROMPT, **fields):
    return prefill.ask(prompt, **FOR_PREFILL, **fields).json()["kv_transfer_params"]


def through(prefill, decode, prompt=PROMPT, **fields):
    """A load that fails is an error, so this is the answer of both servers' weights."""
    params = ticket(prefill, prompt, **fields)
    return tiny.generate(decode, prompt, 8, kv_transfer_params=params, **fields)


class Operator:
    """Commands to servers by the names that a person would type."""

    def __init__(self, client):
        self.client = client

    def meet(self, *servers):
        for server in servers:
            wait_until(functools.partial(self._answers, server), f"the agent of {server.name}")

    def submit(self, server, command):
        return self.client.submit(name_of(server), command, timeout=120)

    def ok(self, server, command):
        result = self.submit(server, command).result()
        assert result.ok, result.message
        return result

    def refusal(self, server, command):
        result = self.submit(server, command).result()
        assert (result.ok, bool(result.silent)) == (False, False), result.message
        return result.message

    def value(self, server, query):
        return self.ok(server, query).replies[0].value

    def load(self, server, section):
        return self.value(server, control.Loads((section,)))[section]

    def versions(self, server):
        """The agent's, and each rank's."""
        ranks = self.ok(server, control.Get(("weights_version",))).replies
        announced = self.load(server, "server")["weights_version"]
        return {announced, *(rank.value["weights_version"] for rank in ranks)}

    def wait_until_no_blocks_are_held(self, *servers):
        def held():
            return [dp for s in servers for dp in self.load(s, "memory") if dp["kv_usage"]]

        wait_until(lambda: not held(), "every block to be free")

    def _answers(self, server):
        return self.client.send(name_of(server), control.Loads(("server",)), timeout=5).ok


class Trainer:
    """Rank 0 of a gloo group beside torch's default one, made as trainers make it for SGLang."""

    def __init__(self, size):
        self.init = control.InitWeightsGroup("127.0.0.1", free_port(), 1, size, backend="gloo")

    def update(self, operator, server, weights, version):
        """Has `server` join the group, take `weights`, and leave."""
        joined = operator.submit(server, self.init)
        self._join()
        assert joined.result().ok, joined.result().message
        command = control.UpdateWeightsFromGroup(*listing(weights), version=version)
        updated = operator.submit(server, command)
        for weight in weights.values():
            self._group.broadcast(weight, 0).wait()
        assert updated.result().ok, updated.result().message
        operator.ok(server, control.DestroyWeightsGroup())
        self._leave()

    def _join(self):
        init, timeout = self.init, timedelta(seconds=120)
        store = dist.TCPStore("127.0.0.1", init.master_port, init.world_size, True, timeout)
        self._group, _ = dist.distributed_c10d._new_process_group_helper(
            *(init.world_size, 0, [], dist.Backend("gloo")),
            dist.PrefixStore(init.group_name, store),
            group_name=init.group_name,
            timeout=timeout,
        )
        ranks = {rank: rank for rank in range(init.world_size)}
        dist.distributed_c10d._world.pg_group_ranks[self._group] = ranks

    def _leave(self):
        world = dist.distributed_c10d._world
        for table in (world.pg_map, world.pg_names, world.pg_group_ranks):
            del table[self._group]
        torch._C._distributed_c10d._unregister_process_group(self.init.group_name)


def listing(weights):
    """The names, dtypes and shapes of an update."""
    shapes = tuple(tuple(weight.shape) for weight in weights.values())
    return tuple(weights), ("float32",) * len(weights), shapes
