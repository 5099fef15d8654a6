"""What any comparison must do: import both frameworks, build both nets, copy the weights, run each once.

Usage: floor.py PT_CALL MS_CALL SHAPE [--train], as in floor.py 'MLP(10)' 'MLP(10)' 8,64.
It prints how far apart the outputs are, relative to PyTorch's largest.
"""

import os
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import pt_nets
import torch

# Each framework has its own oneDNN, which reads the cap at its first convolution. MindSpore's needs the
# cap to be fast and PyTorch's is slowed by it, so PyTorch's goes first.
torch.conv2d(torch.zeros(2, 16, 64, 64), torch.zeros(16, 16, 3, 3))
os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX2"

import mindspore as ms  # noqa: E402
import ms_nets  # noqa: E402

PT_NAMES = {
    "gamma": "weight",
    "beta": "bias",
    "gamma_": "gamma",
    "moving_mean": "running_mean",
    "moving_variance": "running_var",
}


def generate_input(shape: str) -> np.ndarray:
    return np.random.default_rng(0).standard_normal([int(size) for size in shape.split(",")], np.float32)


def build_nets(pt_call: str, ms_call: str, shape: str) -> tuple[Any, Any, np.ndarray]:
    return eval(pt_call, vars(pt_nets)).eval(), eval(ms_call, vars(ms_nets)), generate_input(shape)


def get_weights(pt_net: Any) -> dict[str, np.ndarray]:
    """By the number of their layer, since the ports declare their layers in PyTorch's order."""
    modules = [module for module in pt_net.modules() if list(module.parameters(recurse=False))]
    return {
        f"{number}.{name}": tensor.detach().numpy()
        for number, module in enumerate(modules)
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
    }


def load_weights(weights: Mapping[str, np.ndarray], ms_net: Any) -> None:
    cells = [cell for _, cell in ms_net.cells_and_names() if list(cell.get_parameters(expand=False))]
    numbers = dict.fromkeys(name.partition(".")[0] for name in weights)
    for number, cell in zip(numbers, cells, strict=True):
        for name, parameter in cell.parameters_and_names(expand=False):
            parameter.set_data(ms.Tensor(weights[f"{number}.{PT_NAMES.get(name, name)}"]))


def forward(pt_net: Any, ms_net: Any, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    with torch.no_grad():
        return pt_net(torch.from_numpy(x)).numpy(), ms_net(ms.Tensor(x)).asnumpy()


def run_forward_and_backward(pt_net: Any, ms_net: Any, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    expected = pt_net.train()(torch.from_numpy(x).requires_grad_())
    expected.sum().backward()
    ms_net.set_train()
    actual, (input_gradient, gradients) = ms.value_and_grad(ms_net, 0, ms_net.trainable_params())(
        ms.Tensor(x)
    )
    for gradient in (input_gradient, *gradients):
        gradient.asnumpy()  # MindSpore runs behind Python until a value is read
    return expected.detach().numpy(), actual.asnumpy()


def main() -> None:
    pt_net, ms_net, x = build_nets(*sys.argv[1:4])
    load_weights(get_weights(pt_net), ms_net)
    expected, actual = (run_forward_and_backward if "--train" in sys.argv else forward)(pt_net, ms_net, x)
    print("difference", np.abs(actual - expected).max() / np.abs(expected).max())


if __name__ == "__main__":
    main()
