"""Where metrics go: Python's log, `metric.log` and `benchmark_run.log`, or TensorBoard. All are local."""

import importlib.util
import logging
import os
import sys
import time
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from tf_hooks.records import build_metric_record, run_record
from tierkit.errors import InputError
from tierkit.system.files import StrPath, check_output_path, make_directory, to_json, write_json

RUN_LOG_SCHEMA = 1
log = logging.getLogger("tf_hooks")
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)  # whoever adds a hook wants to see its metrics


class MetricLogger(Protocol):
    def log_metric(
        self, name: str, value: Any, unit: str | None = None, global_step: Any = None, extras: Any = None
    ) -> None: ...


Loggers = MetricLogger | Sequence[MetricLogger]


class BaseBenchmarkLogger:
    """Writes to the Python logger "tf_hooks", or to standard error while logging is not set up."""

    def log_metric(
        self,
        name: str,
        value: Any,
        unit: str | None = None,
        global_step: Any = None,
        extras: Mapping[str, Any] | None = None,
    ) -> None:
        """Log one number, which may be a NumPy or eager scalar. Anything else is dropped with a warning."""
        record = build_metric_record(name, value, unit, global_step, extras)
        if record is None:
            log.warning("metric %r was not logged: its value is not one number, but %.80r", name, value)
        else:
            self._write_metric(record)

    def log_evaluation_result(self, eval_results: Mapping[str, Any]) -> None:
        """Log each entry as a metric, at the step given by the entry "global_step"."""
        for name in sorted(eval_results.keys() - {"global_step"}):
            self.log_metric(name, eval_results[name], global_step=eval_results.get("global_step"))

    def log_run_info(
        self, model_name: str, dataset_name: str, run_params: Mapping[str, Any], test_id: str | None = None
    ) -> None:
        """Log what is being run, and on which TensorFlow and machine."""
        self._write_run(run_record(model_name, dataset_name, run_params, test_id))

    def on_finish(self, status: str) -> None:
        """Log how the run ended, such as "success" or "failure"."""
        _log_message(f"Benchmark finished: {to_json(status)}")

    def _write_metric(self, record: dict[str, Any]) -> None:
        _log_message(f"Benchmark metric: {to_json(record)}")

    def _write_run(self, record: dict[str, Any]) -> None:
        _log_message(f"Benchmark run: {to_json(record)}")


class BenchmarkFileLogger(BaseBenchmarkLogger):
    """Appends metrics to `metric.log`, a JSON object a line, and keeps the run in `benchmark_run.log`."""

    def __init__(self, logging_dir: StrPath):
        directory = _resolve_local_directory(logging_dir)
        self._metrics_path, self._run_path = directory / "metric.log", directory / "benchmark_run.log"
        self._run: dict[str, Any] = {}
        check_output_path(self._run_path, is_earlier_output=_is_run_log)
        try:
            with self._metrics_path.open("a+b") as file:
                # A power cut or a full disk may have left half a line, which must not swallow our first.
                file.seek(max(file.tell() - 1, 0))
                if file.read(1) not in (b"", b"\n"):
                    file.write(b"\n")
        except OSError as error:
            raise InputError(f"cannot write {self._metrics_path}: {error.strerror}") from None

    def on_finish(self, status: str) -> None:
        self._write_run({**self._run, "status": status})

    def _write_metric(self, record: dict[str, Any]) -> None:
        # One write for the whole line: nothing waits in a buffer for a kill, and writers do not mix.
        try:
            with self._metrics_path.open("ab") as file:
                file.write(f"{to_json(record)}\n".encode())
        except OSError as error:  # a full disk must not cost the training run
            log.warning("cannot write %s: %s", self._metrics_path, error.strerror)
            super()._write_metric(record)

    def _write_run(self, record: dict[str, Any]) -> None:
        write_json(self._run_path, record, schema=RUN_LOG_SCHEMA)
        self._run = record


class TensorBoardLogger(BaseBenchmarkLogger):
    """Writes metrics as TensorBoard scalars, each flushed at once. Run information goes to Python's log."""

    def __init__(self, log_dir: StrPath):
        if not importlib.util.find_spec("tensorflow"):
            raise InputError(
                "TensorBoardLogger needs TensorFlow; keras.callbacks.TensorBoard shows the rate too"
            )
        import tensorflow as tf

        # tf.summary would need the tensorboard package, and eager mode or a graph that is still open.
        name = f"events.out.tfevents.{int(time.time())}.{os.getpid()}.{uuid.uuid4().hex[:8]}"
        self._writer = tf.io.TFRecordWriter(str(_resolve_local_directory(log_dir) / name))
        self._event_type = tf.compat.v1.Event
        self._write_event(file_version="brain.Event:2")

    def _write_metric(self, record: dict[str, Any]) -> None:
        workers = [extra["value"] for extra in record["extras"] if extra["name"] == "worker"]
        scalar = {"tag": "/".join(map(str, [record["name"], *workers])), "simple_value": record["value"]}
        self._write_event(step=record["global_step"], summary={"value": [scalar]})

    def _write_event(self, **fields: Any) -> None:
        self._writer.write(self._event_type(wall_time=time.time(), **fields).SerializeToString())
        self._writer.flush()


def as_loggers(metric_logger: Any) -> list[MetricLogger]:
    """The loggers that a `metric_logger` argument stands for."""
    if metric_logger is None:
        return [BaseBenchmarkLogger()]
    loggers = list(metric_logger) if isinstance(metric_logger, list | tuple) else [metric_logger]
    if not loggers or any(isinstance(one, type) or not hasattr(one, "log_metric") for one in loggers):
        raise InputError(
            f"metric_logger must be an object with a log_metric method, but is {metric_logger!r}"
        )
    return loggers


def _is_run_log(path: Path) -> bool:
    """TensorFlow's models repository writes the same layout, without a schema number."""
    content = path.read_bytes()
    return not content or b'"model_name"' in content or b'"status"' in content


def _log_message(message: str) -> None:
    if log.hasHandlers():
        log.info("%s", message)
    elif log.isEnabledFor(logging.INFO):
        print(message, file=sys.stderr)


def _resolve_local_directory(path: StrPath) -> Path:
    if "://" in os.fspath(path):
        raise InputError(f"cannot log to {path}: give a local directory")
    return make_directory(path)
