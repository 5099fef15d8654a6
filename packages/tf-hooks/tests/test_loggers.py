import json
import logging
import socket
import subprocess
import sys
import time
from datetime import datetime

import numpy as np
import pytest
import tensorflow as tf

from tf_hooks import BaseBenchmarkLogger, BenchmarkFileLogger, ExamplesPerSecondMeter, TensorBoardLogger
from tf_hooks.suite.workloads import create_monitored_session


def parse_strict_json(text):
    return json.loads(text, parse_constant=pytest.fail)


def read_lines(directory):
    return [parse_strict_json(line) for line in (directory / "metric.log").read_text().splitlines()]


def test_the_metric_format(tmp_path):
    extras = {"b": np.float32("nan"), "a": np.int8(1), "c": tmp_path}
    BenchmarkFileLogger(tmp_path / "a b").log_metric("lo\nss", np.float32(0.5), "nats", np.int64(7), extras)
    (record,) = read_lines(tmp_path / "a b")
    assert datetime.strptime(record.pop("timestamp"), "%Y-%m-%dT%H:%M:%S.%fZ").year > 2000
    assert record == {
        "name": "lo\nss",
        "value": 0.5,
        "unit": "nats",
        "global_step": 7,
        "extras": [
            {"name": "a", "value": 1},
            {"name": "b", "value": None},
            {"name": "c", "value": str(tmp_path)},
        ],
    }


def test_numbers_of_every_kind_and_nothing_else(tmp_path, caplog):
    logger = BenchmarkFileLogger(tmp_path)
    numbers = [np.nan, -np.inf, np.uint8(3), tf.constant(4.0, tf.bfloat16), tf.Variable(5), np.array([6.0])]
    for value in (*numbers, "7", None, [1, 2], np.zeros(2), 1j):
        logger.log_metric("x", value, global_step=tf.constant(2))
    assert [record["value"] for record in read_lines(tmp_path)] == [None, None, 3, 4, 5, 6]
    assert caplog.text.count("was not logged") == 5


def test_an_evaluation_result(tmp_path):
    BenchmarkFileLogger(tmp_path).log_evaluation_result({"loss": 2, "global_step": np.int64(9), "acc": 1})
    assert [(r["name"], r["global_step"]) for r in read_lines(tmp_path)] == [("acc", 9), ("loss", 9)]


def test_the_run_format_without_secrets_or_network(tmp_path, monkeypatch):
    monkeypatch.setattr(socket, "socket", pytest.fail)
    monkeypatch.setattr(socket, "getaddrinfo", pytest.fail)
    for name in ("TF_VAR_database", "TF_TOKEN_example", "TF_FLAVOUR"):
        monkeypatch.setenv(name, f"value of {name}")
    logger = BenchmarkFileLogger(tmp_path)
    parameters = {
        "n": np.int64(3),
        "rate": np.float32(0.5),
        "amp": True,
        "name": "x",
        "sizes": [1],
        "z": np.nan,
    }
    logger.log_run_info("resnet", "digits", parameters, "t1")
    logger.on_finish("success")
    text = (tmp_path / "benchmark_run.log").read_text()
    run = parse_strict_json(text)
    assert [run[key] for key in ("model_name", "dataset", "test_id", "status")] == [
        "resnet", {"name": "digits"}, "t1", "success",
    ]  # fmt: skip
    assert run["tensorflow_version"]["version"] == tf.__version__
    assert run["machine_config"]["memory_total"] > 0
    assert run["run_parameters"] == [
        {"name": "amp", "bool_value": "True"},
        {"name": "n", "long_value": 3},
        {"name": "name", "string_value": "x"},
        {"name": "rate", "float_value": 0.5},
        {"name": "sizes", "string_value": "[1]"},
        {"name": "z", "float_value": None},
    ]
    assert text.count("value of") == text.count("value of TF_FLAVOUR") == 1


def test_lines_are_whole_after_two_writers_are_killed(tmp_path):
    code = (
        "import sys, tf_hooks\n"
        "logger = tf_hooks.BenchmarkFileLogger(sys.argv[1])\n"
        "while True: logger.log_metric(sys.argv[2], 1.0)"
    )
    path = tmp_path / "metric.log"
    writers = [subprocess.Popen([sys.executable, "-c", code, tmp_path, name]) for name in ("one", "two")]
    try:
        while not (path.exists() and all(name in path.read_text() for name in ('"one"', '"two"'))):
            assert all(writer.poll() is None for writer in writers)
            time.sleep(0.05)
    finally:
        for writer in writers:
            writer.kill()
            writer.wait()
    assert path.read_text().endswith("\n")
    assert {record["name"] for record in read_lines(tmp_path)} == {"one", "two"}


def test_a_torn_line_does_not_spoil_the_next(tmp_path):
    (tmp_path / "metric.log").write_text('{"name": "a"}\n{"na')
    BenchmarkFileLogger(tmp_path).log_metric("b", 1)
    first, torn, last = (tmp_path / "metric.log").read_text().splitlines()
    assert (first, torn, parse_strict_json(last)["name"]) == ('{"name": "a"}', '{"na', "b")


def test_a_failed_write_goes_to_the_log_instead(tmp_path, caplog):
    logger = BenchmarkFileLogger(tmp_path)
    (tmp_path / "metric.log").unlink()
    (tmp_path / "metric.log").mkdir()
    logger.log_metric("loss", 1)
    assert "cannot write" in caplog.text
    assert '"name": "loss"' in caplog.text


@pytest.mark.parametrize("kind", [BenchmarkFileLogger, TensorBoardLogger])
def test_a_directory_that_cannot_be_used(kind, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match="cannot create"):
        kind(tmp_path / "file")
    with pytest.raises(ValueError, match="local directory"):
        kind("ram://logs")


def test_figures_show_whether_or_not_logging_is_set_up(caplog, capsys, monkeypatch):
    BaseBenchmarkLogger().log_metric("a", 1)
    assert 'Benchmark metric: {"name": "a", "value": 1.0' in caplog.text
    assert not capsys.readouterr().err
    monkeypatch.setattr(logging.getLogger("tf_hooks"), "hasHandlers", lambda: False)
    BaseBenchmarkLogger().log_metric("b", 1)
    assert '"name": "b"' in capsys.readouterr().err


def read_scalars(directory):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(directory)).Reload()
    return {tag: [(e.step, e.value) for e in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def test_tensorboard_reads_the_figures_of_a_loop(tmp_path, clock, logger, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "tensorboard", None)  # writing must not need it
        board = TensorBoardLogger(tmp_path)
        with ExamplesPerSecondMeter(8, 1, metric_logger=[board, logger], clock=clock) as meter:
            for seconds in (9, 1, 4):
                clock.advance(seconds)
                meter.step()
    assert read_scalars(tmp_path)["current_examples_per_sec"] == [(2, 8), (3, 2)]
    assert set(read_scalars(tmp_path)) == {metric["name"] for metric in logger.logged_metric}


def test_tensorboard_from_a_finalized_graph(tmp_path, work):
    with create_monitored_session():
        TensorBoardLogger(tmp_path).log_metric("loss", 0.25, global_step=np.int64(3))
    assert read_scalars(tmp_path) == {"loss": [(3, 0.25)]}
