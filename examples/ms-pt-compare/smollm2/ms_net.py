from mindone.transformers import LlamaForCausalLM
from transformers import AutoConfig


def TestNet(model):
    return LlamaForCausalLM(AutoConfig.from_pretrained(model, attn_implementation="eager"))
