"""The floor for a Llama: floor_llama.py MODEL_DIRECTORY. mindone needs the emulated operators on CPU."""

import sys

sys.modules["torchvision"] = sys.modules["timm"] = None  # transformers would import them

import mindspore as ms  # noqa: E402
import numpy as np  # noqa: E402
import torch  # noqa: E402
import transformers  # noqa: E402

from ms_pt_compare.backends.mindspore.emulation.patching import get_emulator  # noqa: E402

with get_emulator().set_enabled(True):
    import mindone.transformers

    config = transformers.AutoConfig.from_pretrained(sys.argv[1], attn_implementation="eager")
    reference = transformers.LlamaForCausalLM(config).float().eval()
    target = mindone.transformers.LlamaForCausalLM(config).set_train(False)
    weights = reference.state_dict()
    for name, parameter in target.parameters_and_names():
        parameter.set_data(ms.Tensor(weights[name.replace("embedding_table", "weight")].numpy()))
    ids = np.random.default_rng(0).integers(config.vocab_size, size=(2, 16))
    with torch.no_grad():
        expected = reference(torch.tensor(ids))[0].numpy()
    actual = target(ms.Tensor(ids))[0].asnumpy()
print("difference", np.abs(actual - expected).max() / np.abs(expected).max())
