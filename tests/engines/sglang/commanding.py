"""What the tests of fleet commands share: an operator, and tiny checkpoints to update with."""

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from kvbus import control
from tests.engines.fronted import name_of
from tests.engines.servers import wait_until
from tests.engines.sglang.tiny import Tiny


class Checkpoint(Tiny):
    @property
    def tensors(self):
        return load_file(self.folder / "model.safetensors")

    def tokens(self, seed, lora=None):
        """What plain transformers goes on with, or peft."""
        model = AutoModelForCausalLM.from_pretrained(self.folder)
        if lora:
            from peft import PeftModel

            model = PeftModel.from_pretrained(model, lora)
        prompt = torch.tensor([self.prompt(seed)])
        output = model.generate(input_ids=prompt, max_new_tokens=8, do_sample=False)
        return output[0, prompt.shape[1] :].tolist()

    def text(self, seed, lora=None):
        return self._tokenizer.decode(self.tokens(seed, lora), skip_special_tokens=True)


class Operator:
    def __init__(self, client):
        self.client = client

    def do(self, server, command):
        result = self.client.send(name_of(server), command, timeout=120)
        assert result.ok, result.message
        return result

    def do_all(self, command, role=None):
        result = self.client.send_all(command, timeout=120, role=role)
        assert result.ok, result.message

    def refusal(self, server, command, timeout=120):
        result = self.client.send(name_of(server), command, timeout=timeout)
        assert not result.ok, result.message
        return result.message

    def section(self, server, name):
        return self.do(server, control.Loads(sections=(name,))).replies[0].value[name]

    def version(self, server):
        """The one weights version that its agent announces and all of its ranks have."""
        ranks = self.do(server, control.Get(names=("weights_version",))).replies
        announced = self.section(server, "server")["weights_version"]
        assert {rank.value["weights_version"] for rank in ranks} == {announced}
        return announced

    def wait_for_agents(self, *servers):
        def is_ready(server):
            result = self.client.send(name_of(server), control.Loads(sections=("server",)))
            return result.ok and result.replies[0].value["server"]["reason"] is None

        wait_until(lambda: all(map(is_ready, servers)), "the agents", every=0.5)
