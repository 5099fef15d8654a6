"""A report.json written by release 0.1.0 opens whole."""

from pathlib import Path

from tierkit.system.files import read_json
from ut_compile import Finding, PhaseReport, Report


def test_every_stored_key_is_still_written():
    stored = read_json(Path(__file__).parent / "stored/schema1/report.json")
    phases = {name: PhaseReport(**phase) for name, phase in stored["phases"].items()}
    findings = [Finding(**finding) for finding in stored["findings"]]
    written = Report(stored["net"], phases, findings, stored["device"], stored["mindspore"]).to_dict()
    assert all(finding.pop("wrong_mode") is None for finding in written["findings"])
    assert all(phase.pop("variable_axis_recompiles") is None for phase in written["phases"].values())
    assert written == stored
    assert stored["verdict"] == "wrong"
