"""Session hooks by name, as a command line would ask for them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from typing import Any

import tensorflow as tf

from tf_hooks.hooks import ExamplesPerSecondHook, LoggingMetricHook
from tf_hooks.loggers import BaseBenchmarkLogger, BenchmarkFileLogger, Loggers
from tierkit.errors import InputError
from tierkit.system.files import StrPath
from tierkit.system.suggestions import format_suggestion

_USUAL_TENSORS = ("learning_rate", "cross_entropy", "train_accuracy")


@dataclass
class _Options:
    batch_size: int | None = None
    every_n_steps: int | None = None
    every_n_secs: float | None = None
    every_n_iter: int = 100
    warm_steps: int = 5
    save_steps: int = 1000
    tensors_to_log: Any = None
    model_dir: StrPath | None = None
    benchmark_log_dir: StrPath | None = None
    metric_logger: Loggers | None = None

    @property
    def tensors(self) -> Any:
        return {name: name for name in _USUAL_TENSORS} if self.tensors_to_log is None else self.tensors_to_log

    def logger(self) -> Loggers:
        if self.benchmark_log_dir is not None and self.metric_logger is not None:
            raise InputError("give benchmark_log_dir or metric_logger, not both")
        if self.benchmark_log_dir is not None:
            return BenchmarkFileLogger(self.benchmark_log_dir)
        return BaseBenchmarkLogger() if self.metric_logger is None else self.metric_logger


def get_train_hooks(name_list: Iterable[str] | str | None, use_tpu: bool = False, **kwargs: Any) -> list[Any]:
    """The hooks with these names, in any letter case, or none with `use_tpu`. They share `kwargs`.

    Raises:
        ValueError: A name is unknown, no hook takes one of the arguments, or a value is wrong.
    """
    known = [field.name for field in fields(_Options)]
    for argument in kwargs:
        if argument not in known:
            raise InputError(f"no hook takes the argument {argument!r}{_format_hint(argument, known)}")
    names = name_list.split(",") if isinstance(name_list, str) else name_list or ()
    builders = [_find_builder(name.strip()) for name in names if name.strip()]
    return [] if use_tpu else [build(_Options(**kwargs)) for build in builders]


def _find_builder(name: str) -> Callable[[_Options], Any]:
    for known, build in _BUILDERS.items():
        if known.lower() == name.lower():
            return build
    raise InputError(f"unknown hook {name!r}{_format_hint(name, list(_BUILDERS))}")


def _format_hint(name: str, known: list[str]) -> str:
    return format_suggestion(name, known) or f"; use one of {', '.join(known)}"


def _build_examples_per_second_hook(options: _Options) -> Any:
    if options.batch_size is None:
        raise InputError("ExamplesPerSecondHook needs batch_size: a guess would make every figure wrong")
    steps, seconds = options.every_n_steps, options.every_n_secs
    if steps is not None or seconds is None:
        steps, seconds = 100 if steps is None else steps, None
    return ExamplesPerSecondHook(options.batch_size, steps, seconds, options.warm_steps, options.logger())


def _build_logging_metric_hook(options: _Options) -> Any:
    seconds = 600 if options.every_n_secs is None else options.every_n_secs
    return LoggingMetricHook(options.tensors, metric_logger=options.logger(), every_n_secs=seconds)


def _build_logging_tensor_hook(options: _Options) -> Any:
    return tf.compat.v1.train.LoggingTensorHook(options.tensors, every_n_iter=options.every_n_iter)


def _build_profiler_hook(options: _Options) -> Any:
    if options.model_dir is None:
        raise InputError("ProfilerHook needs model_dir, the directory for its traces")
    return tf.compat.v1.train.ProfilerHook(save_steps=options.save_steps, output_dir=str(options.model_dir))


_BUILDERS: dict[str, Callable[[_Options], Any]] = {
    "ExamplesPerSecondHook": _build_examples_per_second_hook,
    "LoggingMetricHook": _build_logging_metric_hook,
    "LoggingTensorHook": _build_logging_tensor_hook,
    "ProfilerHook": _build_profiler_hook,
}
