"""Measure training throughput in Keras 3 on any backend, TensorFlow sessions and custom loops."""

from typing import TYPE_CHECKING

from tierkit.system.importing import create_lazy_getattr

if TYPE_CHECKING:
    from tf_hooks.callback import ExamplesPerSecondCallback
    from tf_hooks.factory import get_train_hooks
    from tf_hooks.hooks import ExamplesPerSecondHook, LoggingMetricHook
    from tf_hooks.loggers import BaseBenchmarkLogger, BenchmarkFileLogger, TensorBoardLogger
    from tf_hooks.meter import ExamplesPerSecondMeter

__all__ = [
    "BaseBenchmarkLogger",
    "BenchmarkFileLogger",
    "ExamplesPerSecondCallback",
    "ExamplesPerSecondHook",
    "ExamplesPerSecondMeter",
    "LoggingMetricHook",
    "TensorBoardLogger",
    "get_train_hooks",
]


__getattr__ = create_lazy_getattr(
    __name__,
    callback=["ExamplesPerSecondCallback"],
    factory=["get_train_hooks"],
    hooks=["ExamplesPerSecondHook", "LoggingMetricHook"],
    loggers=["BaseBenchmarkLogger", "BenchmarkFileLogger", "TensorBoardLogger"],
    meter=["ExamplesPerSecondMeter"],
    testing=[],
)
