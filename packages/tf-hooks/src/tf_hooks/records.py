"""The records of `metric.log` and `benchmark_run.log`, laid out as in TensorFlow's models repository."""

import importlib.util
import numbers
import os
import platform
from collections.abc import Mapping
from datetime import datetime, timezone
from typing import Any

import psutil

from tf_hooks.redaction import redact_environment_variable, redact_value
from tierkit.system.files import to_json_value

_PARAMETER_FIELDS = {str: "string_value", int: "long_value", float: "float_value"}


def build_metric_record(
    name: str, value: Any, unit: str | None, global_step: Any, extras: Mapping[str, Any] | None
) -> dict[str, Any] | None:
    """One line of `metric.log`, or None if `value` is not one real number."""
    number = _to_scalar(value)
    if not isinstance(number, numbers.Real):
        return None
    return {
        "name": str(name),
        "value": float(number),
        "unit": unit,
        "global_step": None if global_step is None else int(_to_scalar(global_step)),
        "timestamp": _format_timestamp(),
        "extras": [
            {"name": key, "value": _format_extra(redact_value(key, item))}
            for key, item in sorted((extras or {}).items())
        ],
    }


def run_record(
    model_name: str, dataset_name: str, run_params: Mapping[str, Any], test_id: str | None
) -> dict[str, Any]:
    """The content of `benchmark_run.log`."""
    memory, (version, gpu_info) = psutil.virtual_memory(), _describe_tensorflow()
    return {
        "model_name": redact_value("", model_name),
        "dataset": {"name": redact_value("", dataset_name)},
        "run_date": _format_timestamp(),
        "test_id": test_id,
        "tensorflow_version": version,
        "tensorflow_environment_variables": [
            {"name": name, "value": redact_environment_variable(name, value)}
            for name, value in sorted(os.environ.items())
            if name.startswith("TF_")
        ],
        "run_parameters": [
            _format_parameter(name, redact_value(name, value))
            for name, value in sorted((run_params or {}).items())
        ],
        "machine_config": {
            "cpu_info": {"num_cores": os.cpu_count(), "cpu_info": platform.machine()},
            "gpu_info": gpu_info,
            "memory_total": memory.total,
            "memory_available": memory.available,
        },
    }


def _describe_tensorflow() -> tuple[Any, Any]:
    """Its version and its GPUs, or None for each where it is not installed."""
    if not importlib.util.find_spec("tensorflow"):
        return None, None
    import tensorflow as tf

    gpus = tf.config.list_physical_devices("GPU")
    model = tf.config.experimental.get_device_details(gpus[0]).get("device_name") if gpus else None
    return {"version": tf.version.VERSION, "git_hash": tf.version.GIT_VERSION}, {
        "count": len(gpus),
        "model": model,
    }


def _to_scalar(value: Any) -> Any:
    """A tensor or an array of one element as a Python value; anything else as it is."""
    array = value.numpy() if hasattr(value, "numpy") else value
    return array.item() if getattr(array, "size", None) == 1 and hasattr(array, "item") else array


def _format_extra(value: Any) -> Any:
    scalar = _to_scalar(value)
    return to_json_value(scalar) if scalar is None or isinstance(scalar, str | int | float) else str(scalar)


def _format_parameter(name: str, value: Any) -> dict[str, Any]:
    scalar = _to_scalar(value)
    if isinstance(scalar, bool):
        return {"name": name, "bool_value": str(scalar)}
    field = _PARAMETER_FIELDS.get(type(scalar))
    return {"name": name, field: scalar} if field else {"name": name, "string_value": str(scalar)}


def _format_timestamp() -> str:
    return datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
