"""Pairs that are known to be right: a difference here is a fault of the MindSpore build or the device."""

import os
from pathlib import Path
from typing import Any

import pytest

from ms_pt_compare import assert_match, compare
from ms_pt_compare.suite import nets
from tierkit import mindspore_setup
from tierkit.hardware.devices import Tier
from tierkit.marks import runs_on


@pytest.fixture
def pair(name: str, tier: Tier) -> dict[str, Any]:
    """The arguments of `compare` that give the two nets."""
    mindspore_setup.start_for_checks(tier.name, tier.device_id)
    target = nets.build_net(name, nets.create_mindspore_factory())
    if python := os.environ.get("MS_PT_COMPARE_PT_PYTHON"):
        reference = f"{nets.__name__}:build_reference"
        return {"ms_net": target, "pt_net": reference, "pt_args": repr(name), "pt_python": python}
    return {"ms_net": target, "pt_net": nets.build_reference(name)}


def _compare_model(name: str, record: Any, output_directory: Path, check: str, **options: Any) -> None:
    _, shape, dtype = nets.MODELS[name]
    result = compare(input_shape=shape, input_dtype=dtype, out_path=output_directory, **options)
    record.link(f"{name} against PyTorch, {check}", Path(str(result.folder), "report.html"))
    assert result.verdict == "match", str(result)


@runs_on(level=0)
@pytest.mark.parametrize("name", nets.LAYERS)
def test_layer(name: str, pair: Any) -> None:
    assert_match(input_shape=nets.LAYERS[name][1], **pair)


@runs_on(level=0)
@pytest.mark.parametrize("name", nets.MODELS)
def test_model(name: str, pair: Any, record: Any, tmp_path: Path) -> None:
    _compare_model(name, record, tmp_path, "forward", **pair)


@runs_on(level=1)
@pytest.mark.parametrize("name", nets.LAYERS)
def test_layer_gradients(name: str, pair: Any) -> None:
    assert_match(input_shape=nets.LAYERS[name][1], train=True, **pair)


@runs_on(level=0)
@pytest.mark.parametrize("name", nets.MODELS)
def test_model_gradients(name: str, pair: Any, record: Any, tmp_path: Path) -> None:
    _compare_model(name, record, tmp_path, "training", train=True, **pair)


@runs_on(level=1)
@pytest.mark.parametrize("name", nets.MODELS)
def test_model_in_graph_mode(name: str, pair: Any, record: Any, tmp_path: Path) -> None:
    _compare_model(name, record, tmp_path, "graph mode", graph=True, **pair)


@runs_on(level=1)
@pytest.mark.parametrize("name", nets.MODELS)
def test_model_in_float16(name: str, pair: Any, record: Any, tmp_path: Path) -> None:
    _compare_model(name, record, tmp_path, "float16", precision="float16", **pair)
