import keras
import pytest
import tensorflow as tf

from tf_hooks import ExamplesPerSecondCallback
from tf_hooks.suite.workloads import (
    AVERAGE,
    CURRENT,
    build_keras_model,
    create_arrays,
    create_batches,
    create_clock_advancer,
    get_totals,
)


@pytest.fixture
def fit(clock, logger):
    def fit(model, *data, batch=8, before=lambda callback: [], options=None, **fit_options):
        callback = ExamplesPerSecondCallback(batch, 3, metric_logger=logger, clock=clock, **options or {})
        model.fit(*data, callbacks=[*before(callback), callback], shuffle=False, verbose=0, **fit_options)
        return callback

    return fit


class Custom(keras.Model):
    """Counts neither examples nor steps, and returns no logs."""

    def train_step(self, data):
        self(data[0], training=True)
        return {}


class LossPerStep(keras.Model):
    def train_step(self, data):
        self.metrics[0].update_state(tf.reduce_mean(self(data[0], training=True)))
        return {"loss": self.metrics[0].result()}


class Wrapping(keras.Model):
    def train_step(self, data):
        return super().train_step(data)


@pytest.mark.parametrize(("model_type", "examples"), [(Custom, 40), (LossPerStep, 40), (Wrapping, 35)])
def test_a_custom_step_has_full_batches_unless_it_counts_them(fit, clock, model_type, examples):
    assert get_totals(
        fit(build_keras_model(create_clock_advancer(clock), model_type), create_batches(43, 8))
    )[:2] == (5, examples)


def test_a_custom_step_with_a_short_last_execution(fit, clock):
    model = build_keras_model(create_clock_advancer(clock), LossPerStep, steps_per_execution=4)
    assert get_totals(fit(model, create_batches(80, 8), epochs=2)) == (16, 128, 128 / 1024)


@pytest.mark.parametrize("steps_per_execution", [1, 3])
def test_short_batches_in_the_middle_of_an_epoch(fit, clock, logger, steps_per_execution):
    sizes = []

    def advance_clock(examples, is_training):
        sizes.append(examples)
        clock.advance(examples / 1024)

    optimizer = keras.optimizers.SGD(gradient_accumulation_steps=2)
    model = build_keras_model(advance_clock, optimizer=optimizer, steps_per_execution=steps_per_execution)
    callback = fit(model, create_batches(9, 8).repeat(), steps_per_epoch=7, epochs=2)
    timed = sizes[steps_per_execution:]
    assert get_totals(callback) == (len(timed), sum(timed), sum(timed) / 1024)
    assert set(logger.series(CURRENT).values()) == {1024}
    assert list(logger.series("examples_per_sec")) == [len(sizes)]


def test_keras_knows_better_than_a_wrong_batch_size(fit, clock, caplog):
    model = build_keras_model(create_clock_advancer(clock))
    assert fit(model, create_batches(40, 8), batch=64).summary().examples_per_sec == 1024
    assert fit(model, create_batches(40, 8), batch=4).summary().examples_per_sec == 1024
    assert "batch_size is 4, but Keras counts 8" in caplog.text
    assert (
        fit(model, create_batches(40, 8), batch=4, options={"count_examples": False}).summary().examples == 16
    )


def test_other_callbacks_that_validate(fit, clock):
    model = build_keras_model(create_clock_advancer(clock))

    def validators(callback):
        def validate(*_):
            model.evaluate(create_batches(13, 8), verbose=0)

        def paused(batch, logs):
            if batch == 2:
                with callback.paused():
                    validate()

        hooks = {"on_epoch_begin": validate, "on_epoch_end": validate, "on_train_batch_begin": paused}
        return [keras.callbacks.LambdaCallback(**hooks)]

    assert get_totals(fit(model, create_batches(43, 8), epochs=2, before=validators)) == (11, 78, 78 / 1024)


def test_stopping_within_an_epoch(fit, clock):
    model = build_keras_model(create_clock_advancer(clock))
    stop = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: setattr(model, "stop_training", batch >= 2)
    )
    assert get_totals(fit(model, create_batches(80, 8), before=lambda _: [stop])) == (2, 16, 16 / 1024)


def test_a_count_beyond_float32_is_not_believed(fit, clock):
    model = build_keras_model(create_clock_advancer(clock))
    late = keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: model.metrics[0].count.assign(2.0**26))
    assert fit(model, create_batches(70, 7), batch=7, before=lambda _: [late]).summary().examples == 63


def test_resuming_with_a_new_optimizer_goes_by_the_epoch(fit, clock, logger):
    fit(
        build_keras_model(create_clock_advancer(clock)),
        *create_arrays(32),
        batch_size=8,
        initial_epoch=5,
        epochs=6,
    )
    assert logger.series(AVERAGE) == {24: 1024}


def test_eager_execution_and_evaluation_alone(clock, logger):
    model = build_keras_model(create_clock_advancer(clock), run_eagerly=True)
    callback = ExamplesPerSecondCallback(8, 3, metric_logger=logger, clock=clock)
    model.evaluate(create_batches(8, 8), callbacks=[callback], verbose=0)
    model.fit(*create_arrays(20), batch_size=8, callbacks=[callback], verbose=0)
    assert get_totals(callback) == (2, 12, 12 / 1024)


def test_xla_and_mixed_precision(fit):
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), initial_scale=2.0**40)
    model = keras.Sequential([keras.layers.Dense(1, dtype="mixed_float16")])
    model.compile(optimizer, "mse", jit_compile=True, steps_per_execution=4)
    assert get_totals(fit(model, create_batches(75, 8)))[:2] == (6, 43)
    assert optimizer.iterations.numpy() == 0  # every update overflowed, and was skipped
