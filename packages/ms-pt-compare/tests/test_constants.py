"""Constants are compared, and are overwritten only where a checkpoint would do that."""

import pytest

from ms_pt_compare import compare

PORT = """
import mindspore as ms
from mindspore import nn, ops

class TestNet(nn.Cell):
    def __init__(self):
        super().__init__()
        self.table = ms.Parameter({values}, requires_grad={is_trainable})

    def construct(self, x):
        return x * self.table + self.table
"""
REFERENCE = """
import torch

class TestNet(torch.nn.Module):
    def __init__(self):
        super().__init__()
        {statement}

    def forward(self, x):
        return x * self.table + self.table
"""
RAMP = "10000 ** -(torch.arange(8) / 8)"


@pytest.mark.parametrize(
    ("values", "statement", "verdict", "kinds"),
    [
        (
            "1000 ** -(ops.arange(8.0) / 8)",
            f"self.register_buffer('table', {RAMP})",
            "mismatch",
            ["constant"],
        ),
        (
            "ops.zeros(8)",
            f"self.register_buffer('table', {RAMP}, persistent=False)",
            "mismatch",
            ["constant"],
        ),
        ("ops.zeros(8)", "self.register_buffer('table', torch.randn(8))", "match", []),
        (
            "ops.ones(8)",
            "self.table = torch.nn.Parameter(torch.full((8,), 1e-6))",
            "match",
            ["initial-values"],
        ),
    ],
)
def test_constant(values, statement, verdict, kinds, tmp_path):
    (tmp_path / "ms_net.py").write_text(PORT.format(values=values, is_trainable="Parameter" in statement))
    (tmp_path / "pt_net.py").write_text(REFERENCE.format(statement=statement))
    result = compare(tmp_path / "ms_net.py", tmp_path / "pt_net.py", (2, 8))
    assert (result.verdict, [(item.kind, item.ms_source.line) for item in result.findings]) == (
        verdict,
        [(kind, 8) for kind in kinds],
    )
