"""Accuracy on the held-out images, each of which is counted once, by one rank."""

import re
from typing import Any

import mindspore as ms
import numpy as np

from st_resnet_4p.config.plan import Plan
from st_resnet_4p.events import Reporter
from st_resnet_4p.training.collectives import Sum
from st_resnet_4p.training.loaders import load_held_out_batches


class Evaluation:
    def __init__(self, plan: Plan, net: Any, reporter: Reporter):
        self._plan, self._net, self._reporter = plan, net, reporter
        self._sum = Sum(plan.profile.run.ranks)
        self._batches = load_held_out_batches(plan, reporter.rank).create_tuple_iterator(output_numpy=True)
        self._statistics = [
            weight for weight in net.get_parameters() if re.search(r"\b(moving|running)_", weight.name)
        ]

    def run(self, step: int) -> float:
        """Report and return the accuracy over all ranks."""
        self._average_statistics()
        self._net.set_train(False)
        correct_count = total_count = 0
        for images, labels in self._batches:
            # A short batch is padded, since another shape would be recompiled.
            full = np.resize(images, (self._plan.profile.data.batch, *images.shape[1:]))
            logits = self._net(ms.Tensor(full)).asnumpy()[: len(labels)]
            correct_count += int(((logits.argmax(axis=1) == labels) & np.isfinite(logits).all(axis=1)).sum())
            total_count += len(labels)
            self._reporter.report_stage("evaluating")
        self._net.set_train(True)
        correct_count, total_count = map(
            int, self._sum.sum_arrays([np.array([correct_count, total_count])])[0]
        )
        self._reporter.report_evaluation(step, correct_count, total_count)
        return correct_count / total_count

    def _average_statistics(self) -> None:
        """Each rank's BatchNorm has seen its own shard only. With their mean, all ranks evaluate one
        model."""
        if not self._statistics:
            return
        sums = self._sum.sum_arrays([statistic.asnumpy() for statistic in self._statistics])
        for statistic, total in zip(self._statistics, sums, strict=True):
            statistic.set_data(ms.Tensor(total / self._plan.profile.run.ranks, statistic.dtype))
