"""Prints the callback's counts on the backend that KERAS_BACKEND names, where TensorFlow cannot be
imported."""

import json
import sys

sys.modules["tensorflow"] = None

import keras  # noqa: E402
import numpy as np  # noqa: E402

import tf_hooks  # noqa: E402

x, results = np.ones((43, 4), np.float32), []
for steps_per_execution in (1, 2):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse", steps_per_execution=steps_per_execution)
    logger = tf_hooks.BenchmarkFileLogger(sys.argv[1])
    logger.log_run_info("model", "data", {})
    callback = tf_hooks.ExamplesPerSecondCallback(8, every_n_steps=3, warm_steps=1, metric_logger=logger)
    options = {"batch_size": 8, "callbacks": [callback], "verbose": 0}
    history = model.fit(x, x[:, 0], epochs=2, validation_data=(x, x[:, 0]), **options).history
    model.evaluate(x, x[:, 0], **options)
    model.predict(x, **options)
    assert min(history["examples_per_sec"]) > 0
    summaries = map(callback.summary, ("fit", "evaluate", "predict"))
    results.append([[summary.steps, summary.examples] for summary in summaries])
print(json.dumps(results))
