"""A fault in a cell's code is reported at the statement where it begins."""

import runpy

import pytest

from ms_pt_compare import compare

SOURCE = """
from {framework} import nn


def scale_scores(scores, width):
    scaled = scores * 0.25
    return scaled / width


class TestNet(nn.{base}):
    def __init__(self):
        super().__init__()
        self.fc, self.out = nn.{linear}(8, 8), nn.{linear}(8, 8)

    def {method}(self, x):
        y = self.fc(x)
        scores = y @ x.swapaxes(1, 2)
        scores = scale_scores(scores, x.shape[2])
        mixed = scores.sin() @ y
        mixed = mixed + x
        return self.out(mixed * 2)
"""
DETOUR = "y = self.fc(x) * 4\n        y = y / 4"


@pytest.mark.parametrize(
    ("old", "new", "detail"),
    [
        ("scaled = scores * 0.25", "scaled = scores * 0.5", "it has 0.5 where PyTorch has 0.25"),
        ("scores = y @ x.swapaxes(1, 2)", "scores = y @ y.swapaxes(1, 2)", "it uses y where PyTorch uses x"),
        ("mixed = scores.sin() @ y", "mixed = scores.cos() @ y", "PyTorch's sin"),
    ],
)
def test_the_first_wrong_statement_is_named(old, new, detail, tmp_path):
    port = SOURCE.format(framework="mindspore", base="Cell", linear="Dense", method="construct")
    (tmp_path / "ms_net.py").write_text(port.replace(old, new).replace("y = self.fc(x)", DETOUR))
    (tmp_path / "pt_net.py").write_text(
        SOURCE.format(framework="torch", base="Module", linear="Linear", method="forward")
    )
    nets = [runpy.run_path(str(tmp_path / name))["TestNet"]() for name in ("ms_net.py", "pt_net.py")]
    (fault,) = compare(*nets, (2, 5, 8)).faults
    assert (fault.ms_source.code, fault.pt_source.code) == (new, old)
    assert detail in fault.cause
