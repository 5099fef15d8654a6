"""Train a small Keras model, and exit with 1 if its throughput has fallen below a stored baseline.

python throughput_gate.py --save baseline.json        # once, on a good build
python throughput_gate.py --baseline baseline.json    # in every build
"""

import argparse
import sys

import keras
import numpy as np

import tf_hooks
from tierkit.gates import against_baseline, read_metrics, write_metrics

BATCH_SIZE = 64


def main() -> int:
    parser = argparse.ArgumentParser(description="Gate a small model's throughput against a baseline.")
    parser.add_argument("--width", type=int, default=32, help="units in each hidden layer")
    action = parser.add_mutually_exclusive_group(required=True)
    action.add_argument("--save", metavar="FILE", help="store this run's figures")
    action.add_argument("--baseline", type=read_metrics, metavar="FILE", help="compare with stored figures")
    arguments = parser.parse_args()

    inputs = np.random.default_rng(0).standard_normal((BATCH_SIZE * 60, 16), dtype=np.float32)
    hidden = [keras.layers.Dense(arguments.width, activation="relu") for _ in range(2)]
    model = keras.Sequential([*hidden, keras.layers.Dense(1)])
    model.compile("adam", "mse")
    callback = tf_hooks.ExamplesPerSecondCallback(BATCH_SIZE, every_n_secs=10, warm_steps=5)
    model.fit(inputs, inputs.sum(axis=1), BATCH_SIZE, callbacks=[callback], verbose=0)

    metrics = callback.summary().metrics()
    if arguments.save:
        write_metrics(arguments.save, metrics)
        return 0
    gate = against_baseline(metrics[0], arguments.baseline, tolerance=0.1)
    print(gate)
    return int(not gate.passed)


if __name__ == "__main__":
    sys.exit(main())
