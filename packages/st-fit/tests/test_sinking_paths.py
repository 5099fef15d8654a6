"""The expectations for a card, against MindSpore's own sinking loops with a stub for the device queue."""

import itertools
from dataclasses import replace
from types import SimpleNamespace

import pytest
from mindspore.train import model as model_module

from st_fit import UncheckedWarning, check_fit, promises
from st_fit.recording import create_dataset, record_fit
from st_fit.state import ms
from st_fit.suite.problem import TRAIN, VALID, create_model
from st_fit.trace import Plan


class Queue:
    """A sinking DatasetHelper as mindspore/train/dataset_helper.py has it, and the network that it feeds."""

    def __init__(self, dataset, sink_size):
        rows = dataset.create_tuple_iterator(num_epochs=1, do_copy=True)
        self.batches = itertools.cycle(list(rows))
        steps = sink_size if sink_size > 0 else dataset.get_dataset_size()
        loops_on_device = ms.get_context("mode") == ms.GRAPH_MODE
        self.steps_per_call = getattr(dataset, "__loop_size__", steps) if loops_on_device else 1
        self.calls = steps // self.steps_per_call

    def __iter__(self):
        return iter([()] * self.calls)

    def sink_size(self):
        return self.steps_per_call

    def connect(self, network):
        self.network = network
        return self

    def __call__(self):
        return [self.network(*next(self.batches)) for _ in range(self.steps_per_call)][-1]

    def set_train(self, mode):
        self.network.set_train(mode)

    def set_grad(self, *_):
        pass

    continue_send = stop_send = release = set_grad


@pytest.fixture
def card(monkeypatch):
    real = model_module.DatasetHelper

    def helper(dataset, sinks, sink_size, epochs):
        return Queue(dataset, sink_size) if sinks else real(dataset, sinks, sink_size, epochs)

    def get_context(key):
        return "GPU" if key == "device_target" else ms.get_context(key)

    context = SimpleNamespace(**{**vars(ms.context), "get_context": get_context})
    monkeypatch.setattr(model_module, "context", context)
    monkeypatch.setattr(model_module, "DatasetHelper", helper)
    monkeypatch.setattr(model_module, "connect_network_with_dataset", lambda net, queue: queue.connect(net))


@pytest.mark.usefixtures("card")
def test_the_suite_passes_when_data_sinks(run_suite):
    reports = run_suite("test_sink_size and (half or longer) or test_validation_with_sinking and training")
    assert {report.nodeid: report.longreprtext for report in reports if not report.passed} == {}


@pytest.mark.usefixtures("card")
def test_the_suite_catches_a_queue_that_loses_a_batch(run_suite, monkeypatch):
    real = Queue.connect
    monkeypatch.setattr(Queue, "connect", lambda self, network: next(self.batches) and real(self, network))
    for report in run_suite("test_sink_size and half"):
        assert "differs from NumPy" in report.longrepr.reprcrash.message


@pytest.mark.usefixtures("card", "ms_mode")
def test_check_fit_when_data_sinks():
    options = {"dataset_sink_mode": True, "valid_dataset_sink_mode": True, "sink_size": 3}
    with pytest.warns(UncheckedWarning, match="cannot see batches under data sinking"):
        report = check_fit(create_model(), create_dataset(TRAIN), create_dataset(VALID), **options)
    assert list(report.unchecked) == ["batches"]
    assert {"sinking", "updates", "metrics", "resume"} <= set(report.kept)


def test_a_card_that_does_not_sink_breaks_the_promise():
    trace = record_fit(create_model(), TRAIN, [], Plan(1, dataset_sink_mode=True))
    assert promises.check_sinking(replace(trace, device="Ascend", graph_mode=True)).status == "broken"
