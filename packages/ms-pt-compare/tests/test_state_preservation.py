"""Training with a comparison in the middle equals training without it, bit for bit."""

import mindspore as ms
import numpy as np
import pytest
import torch
from mindspore import nn

from ms_pt_compare import assert_match

BATCH = np.random.default_rng(0).normal(size=(16, 8)).astype(np.float32)


def build_target(rate=0.25):
    return nn.SequentialCell(nn.Dense(8, 8), nn.BatchNorm1d(8), nn.Dropout(p=rate), nn.Dense(8, 8))


def build_reference(rate=0.25):
    layers = torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout(rate), torch.nn.Linear(8, 8)
    return torch.nn.Sequential(*layers)


@pytest.mark.parametrize("options", [{}, {"train": True}, {"precision": "float16"}])
def test_mindspore_training_is_unchanged(ms_mode, options):
    def train_model(is_checked):
        ms.set_seed(1)
        ms.manual_seed(1)
        net, reference = build_target(0.0), build_reference(0.0)  # the CPU dropout kernel is not reproducible
        optimizer = nn.Momentum(net.trainable_params(), 0.1, 0.5)
        step = nn.TrainOneStepCell(nn.WithLossCell(net, nn.MSELoss()), optimizer).set_train()
        losses = []
        for index in range(6):
            losses.append(float(step(ms.Tensor(BATCH), ms.Tensor(BATCH))))
            if is_checked and index == 2:
                assert_match(net, reference, [4, 8], **options)
        losses += [np.random.random(), *ms.get_rng_state().tolist()]
        return losses, [parameter.asnumpy().tolist() for parameter in net.get_parameters()]

    assert train_model(True) == train_model(False)


@pytest.mark.parametrize("options", [{}, {"train": True}, {"precision": "float16"}])
def test_pytorch_training_is_unchanged(options):
    def train_model(is_checked):
        torch.manual_seed(1)
        net, batch = build_reference(), torch.tensor(BATCH)
        optimizer = torch.optim.Adam(net.parameters(), 0.1)
        for index in range(6):
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(net(batch), batch).backward()
            if is_checked and index == 2:
                assert_match(build_target(), net, [4, 8], **options)
            optimizer.step()
        return [tensor.tolist() for tensor in net.state_dict().values()]

    assert train_model(True) == train_model(False)


def test_attributes_and_large_state_are_reset():
    shape = (300, 300)

    class Target(nn.Cell):
        def __init__(self):
            super().__init__()
            self.history, self.total = [], ms.Parameter(np.zeros(shape, np.float32), requires_grad=False)

        def construct(self, x):
            self.history.append(1)
            self.last_input = x
            ms.ops.assign(self.total, self.total + x.broadcast_to(shape))
            return self.total * len(self.history)

    class Reference(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.history = []
            self.register_buffer("total", torch.zeros(shape))

        def forward(self, x):
            self.history.append(1)
            self.last_input = x
            self.total += x
            return self.total * len(self.history)

    target, reference = Target(), Reference()
    assert_match(target, reference, shape)
    assert not any(model.history or hasattr(model, "last_input") for model in (target, reference))
    assert not target.total.asnumpy().any()
    assert not reference.total.any()


def test_a_buffer_that_reuses_a_freed_parameters_id_stays_constant(tmp_path):
    (tmp_path / "pt_net.py").write_text(
        "import torch\nclass TestNet(torch.nn.Module):\n    def __init__(self):\n        super().__init__()\n"
        "        [torch.nn.Linear(2, 2) for _ in range(200)]\n"
        "        for index in range(50): self.register_buffer(f'b{index}', torch.ones(8), persistent=False)\n"
        "    def forward(self, x): return x * sum(self.buffers())\n"
    )

    class Target(nn.Cell):
        def construct(self, x):
            return x * 50

    assert assert_match(Target(), tmp_path / "pt_net.py", [4, 8]).coverage.pt_weights == 0
