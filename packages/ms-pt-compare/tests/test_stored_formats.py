"""Files written by release 0.1.0 open whole: no stored key is dropped or replaced by a default."""

import json
import runpy
import zipfile
from pathlib import Path

import pytest

from ms_pt_compare import Result, compare
from ms_pt_compare.protocols.recording import RECORDING_SCHEMA
from ms_pt_compare.schema.trace import Trace
from tierkit.errors import InputError
from tierkit.system.files import read_json
from tierkit.system.serialization import deserialize_dataclass, serialize_dataclass

STORED = Path(__file__).parent / "stored" / "schema1"
INDEX = "ms-pt-compare.json"


def assert_contains(actual, stored):
    """A later schema may add keys, but every stored key keeps its value."""
    if isinstance(stored, dict):
        assert stored.keys() <= actual.keys()
        for key, value in stored.items():
            assert_contains(actual[key], value)
    elif isinstance(stored, list):
        for actual_item, stored_item in zip(actual, stored, strict=True):
            assert_contains(actual_item, stored_item)
    else:
        assert actual == stored


def compare_with_recording(name, is_correct, **options):
    definitions = runpy.run_path(str(STORED / "ms_net.py"))
    if options.get("train"):
        options |= {
            "loss": (definitions["loss_fn"], None),
            "optimizer": (definitions["make_optimizer"], None),
        }
    return compare(definitions["TestNet"](is_correct), reference=STORED / name, **options)


def test_a_report_opens_whole():
    stored = read_json(STORED / "report.json")
    result = Result.from_dict(stored)
    del stored["schema"]
    assert_contains(json.loads(json.dumps(result.to_dict())), stored)
    assert [(fault.ms_layer, fault.ms_source.line) for fault in result.faults] == [("conv", 10), ("bn", 11)]


@pytest.mark.parametrize(("name", "topic"), [("eval.zip", "survey"), ("train.zip", "train-survey")])
def test_a_recorded_trace_opens_whole(name, topic):
    with zipfile.ZipFile(STORED / name) as archive:
        key, stored = json.loads(archive.read(INDEX))["topics"][topic][0]
    assert key == "trace"
    assert_contains(json.loads(json.dumps(serialize_dataclass(deserialize_dataclass(Trace, stored)))), stored)


@pytest.mark.parametrize(("name", "options"), [("eval.zip", {}), ("train.zip", {"train": True})])
def test_a_recording_gives_the_stored_findings(name, options):
    assert compare_with_recording(name, True, **options).verdict == "match"
    result = compare_with_recording(name, False, **options)
    assert [(f.ms_layer, f.fix, f.confirmed, f.pt_source.line) for f in result.faults] == [
        (f["ms_layer"], f["fix"], True, f["pt_source"]["line"])
        for f in read_json(STORED / "report.json")["findings"]
    ]


def test_a_recording_holds_its_steps_and_its_low_precision_run():
    checks = " ".join(compare_with_recording("train.zip", True, train=True, precision="float16").checks)
    assert all(text in checks for text in ("The loss", "After 2 optimizer steps", "In float16"))


def test_a_recording_of_a_later_schema_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "later.zip", "w") as archive:
        archive.writestr(INDEX, json.dumps({"schema": RECORDING_SCHEMA + 1, "topics": {}}))
    with pytest.raises(InputError, match=f"has schema {RECORDING_SCHEMA + 1}"):
        compare_with_recording(tmp_path / "later.zip", True)
