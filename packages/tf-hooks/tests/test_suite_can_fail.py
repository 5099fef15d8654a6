"""Each fault, planted in the library, must fail the shipped tests that are there to find it."""

import pytest

from tf_hooks import callback, hooks, meter, monitor
from tf_hooks.suite import test_callback, test_hook, test_meter, test_real_time
from tierkit import throughput


def test_a_step_read_before_its_update(monkeypatch, work, clock, logger):
    make_callable = test_hook.v1.Session.make_callable

    def stale(session, fetches):
        read = make_callable(session, fetches)
        return lambda: max(read() - 1, 0)

    monkeypatch.setattr(test_hook.v1.Session, "make_callable", stale)
    with pytest.raises(AssertionError):
        test_hook.test_every_step_is_logged_with_its_own_number(
            work, maker(hooks.ExamplesPerSecondHook, 256, clock, logger), logger
        )


def test_a_mean_of_rates(monkeypatch, work, clock, logger):
    rates, interval = [], throughput.Interval

    def averaged(_, current):
        rates.append(current)
        return interval(sum(rates) / len(rates), current)

    monkeypatch.setattr(throughput, "Interval", averaged)
    with pytest.raises(AssertionError):
        test_hook.test_every_n_steps(
            work, maker(hooks.ExamplesPerSecondHook, 256, clock, logger), logger, 5, 10
        )


def test_timed_validation(monkeypatch, work, clock, logger):
    monkeypatch.setattr(throughput.Throughput, "start", lambda self: None)
    with pytest.raises(AssertionError):
        test_hook.test_validation_and_pauses_are_left_out(
            work, maker(hooks.ExamplesPerSecondHook, 256, clock, logger), clock
        )


def test_short_batches_taken_for_full(monkeypatch, clock, logger):
    monkeypatch.setattr(callback.keras_backend, "read_example_count", lambda model: None)
    with pytest.raises(AssertionError):
        test_callback.test_short_batches_and_executions(
            clock, logger, maker(callback.ExamplesPerSecondCallback, 8, clock, logger), 1
        )


def test_timed_warm_up(monkeypatch, logger):
    monkeypatch.setattr(monitor, "validate_count", lambda *_, **__: 0)
    with pytest.raises(AssertionError):
        test_real_time.test_the_true_rate_is_found(logger)


def test_a_meter_that_does_not_wait(monkeypatch, clock, logger):
    queued = []
    monkeypatch.setattr(meter, "wait_for_devices", lambda: queued and clock.advance(queued.pop()))
    test_meter.test_time_is_read_after_queued_work(queued.append, clock, logger)
    logger.logged_metric.clear()
    monkeypatch.setattr(meter, "has_asynchronous_device", lambda: False)
    with pytest.raises(AssertionError):
        test_meter.test_time_is_read_after_queued_work(queued.append, clock, logger)


def maker(kind, batch_size, clock, logger):
    return lambda **options: kind(batch_size, metric_logger=logger, clock=clock, **options)
