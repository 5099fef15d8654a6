"""Convert timm's published ResNet-50 for mindcv, apply the fix that ms-pt-compare proposes, and classify a
photograph in both frameworks. It needs mindcv, timm, scikit-learn, pillow and a download of 100 MB."""

import sys
import tempfile
from pathlib import Path

import mindspore as ms
import numpy as np
import torch
from huggingface_hub import hf_hub_download
from mindspore import nn
from safetensors.torch import load_file
from sklearn.datasets import load_sample_image

from ms_pt_compare import assert_match, compare
from tierkit import mindspore_setup

mindspore_setup.prepare_process()
# PyPI's torchvision, which timm imports, wants these schemas beside a CPU build of torch.
for name in ("nms", "qnms"):
    if torch.version.cuda is None and not hasattr(torch.ops.torchvision, name):
        torch.library.define(f"torchvision::{name}", "(Tensor boxes, Tensor scores, float limit) -> Tensor")


def main():
    import mindcv
    import timm

    weights = hf_hub_download("timm/resnet50.a1_in1k", "model.safetensors")
    pixels = load_sample_image("china.jpg")[100:324, 120:344] / 255
    photograph = ((pixels - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)).transpose(2, 0, 1)[None]
    photograph = np.ascontiguousarray(photograph, np.float32)
    port, original = mindcv.create_model("resnet50"), timm.create_model("resnet50").eval()
    print(compare(port, original, inputs=photograph, pt_weights=weights))

    port.max_pool = nn.MaxPool2d(3, 2, pad_mode="pad", padding=1)
    with tempfile.TemporaryDirectory() as directory:
        converted = Path(directory, "resnet50.ckpt")
        print(assert_match(port, original, inputs=photograph, pt_weights=weights, save_ms_weights=converted))
        ms.load_param_into_net(port, ms.load_checkpoint(str(converted)))
    original.load_state_dict(load_file(weights))
    scores = port(ms.Tensor(photograph)).asnumpy(), original(torch.tensor(photograph)).detach().numpy()
    ms_value, pt_value = (np.argsort(-one[0])[:5].tolist() for one in scores)
    print(f"Top five classes: MindSpore {ms_value}, PyTorch {pt_value}")
    return int(ms_value != pt_value)


if __name__ == "__main__":
    sys.exit(main())
