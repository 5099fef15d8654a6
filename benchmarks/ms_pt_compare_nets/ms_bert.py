"""A BERT of two narrow layers."""

import sys


def TestNet():
    sys.modules["torchvision"] = sys.modules["timm"] = None  # transformers would import them
    from mindone.transformers import BertModel
    from transformers import BertConfig

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    return BertModel(BertConfig(vocab_size=512, attn_implementation="eager", **sizes))
