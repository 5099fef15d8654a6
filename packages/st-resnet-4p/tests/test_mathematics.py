"""The net, THOR and LARS in one process, against NumPy and against MindSpore's own convolution."""

import itertools
import math

import numpy as np
import pytest

from st_resnet_4p.training import factors
from tierkit.models.arrays import measure_difference

ONE_RANK = {"run.ranks": 1, "data.batch": 6, "net.width": 4, "net.blocks": [1], "net.last_gamma": 1}


def list_net_layers(net):
    from st_resnet_4p.training.layers import list_layers

    return list_layers(net)


def batch(ms, size, seed=0):
    generator = np.random.default_rng(seed)
    return ms.Tensor(generator.standard_normal((6, 3, size, size), np.float32)), ms.Tensor(
        np.arange(6), ms.int32
    )


def test_the_default_net_is_resnet_50(make_plan, ms):
    from st_resnet_4p.training.network import ResNet

    net = ResNet(make_plan(changes={"net.classes": 1000}, profile="imagenet"))
    assert sum(weight.size for weight in net.trainable_params()) == 25_557_032


def test_both_forms_of_convolution_give_the_same_loss_and_gradients(make_plan, ms):
    from st_resnet_4p.training.network import ResNet
    from st_resnet_4p.training.step_loop import Gradients

    found, nets = {}, {}
    for form in ("matmul", "native"):  # on maps of 3, 2, 1 and 1 pixels a side
        plan = make_plan(
            changes=ONE_RANK | {"net.blocks": [1] * 4, "data.image_size": 12, "net.convolutions": form}
        )
        nets[form] = ResNet(plan)
        cell = Gradients(plan, nets[form], nets[form].trainable_params())
        loss, gradients, _ = cell(*batch(ms, 12))
        found[form] = {"loss": float(loss)} | {
            w.name: g.asnumpy() for w, g in zip(cell.weights, gradients, strict=True)
        }
    assert found["matmul"]["loss"] == pytest.approx(found["native"]["loss"], rel=1e-5)
    assert {len(layer.taps) for layer in list_net_layers(nets["matmul"])} == {1, 4, 9, 49}
    for actual, native in zip(list_net_layers(nets["matmul"]), list_net_layers(nets["native"]), strict=True):
        shape = (actual.shape.outputs, actual.shape.inputs, -1)
        expected = found["native"][native.get_weight().name].reshape(shape)
        assert (
            measure_difference(
                found["matmul"][actual.get_weight().name].reshape(shape), expected[..., actual.taps]
            ).relative_l2
            < 1e-3
        )
        assert not np.delete(expected, actual.taps, axis=2).any()


def compute_second_moments(layer, x, dout):
    """A, G and the weight gradient of a convolution, pixel by pixel, from (channels, pixels, batch) maps."""
    kernel, stride, size = layer.shape.kernel, layer.shape.stride, layer.shape.size
    padding = [(0, 0), (kernel // 2,) * 2, (kernel // 2,) * 2, (0, 0)]
    x = np.pad(x.reshape(-1, size, size, 6).astype(np.float64), padding)
    patches, gradients = [], []
    for pixel, image in itertools.product(range(dout.shape[1]), range(6)):
        top, left = (stride * job_placement for job_placement in divmod(pixel, layer.shape.output_size))
        patches.append(x[:, top : top + kernel, left : left + kernel, image].ravel())
        gradients.append(6.0 * dout[:, pixel, image])  # of the image's own loss, not of the batch's mean
    a, g = np.array(patches), np.array(gradients, np.float64)
    return a.T @ a / len(a), g.T @ g / 6, g.T @ a / 6


def compute_damped_blocks(factor, max_width, damping):
    block = np.arange(len(factor)) // max(w for w in range(1, max_width + 1) if len(factor) % w == 0)
    return factor * (block[:, None] == block) + math.sqrt(damping) * np.eye(len(factor))


@pytest.mark.parametrize("form", ["matmul", "native"])
def test_thors_steps_equal_a_numpy_calculation(form, make_plan, ms):
    from st_resnet_4p.training.network import ResNet
    from st_resnet_4p.training.optimizers import build_momentum_optimizer
    from st_resnet_4p.training.step_loop import Gradients
    from st_resnet_4p.training.thor import Curvature, Preconditioned

    thor = {"rate": 0.02, "ramp_steps": 0, "decay": "constant", "momentum": 0.5, "weight_decay": 0.01}
    thor |= {"damping": 0.04, "block": 8, "interval": 2, "refresh_above": 0, "freeze_below": 0}
    plan = make_plan("thor", ONE_RANK | {"data.image_size": 12, "net.convolutions": form, "thor": thor})
    net = ResNet(plan)
    weights, layers = net.trainable_params(), list_net_layers(net)
    curvature = Curvature(plan, layers)
    gradient_cell = Gradients(plan, net, weights, curvature.probes)
    optimizer = Preconditioned(build_momentum_optimizer(plan, gradient_cell.weights), curvature.inverses)
    kept, velocities = {}, {weight.name: 0.0 for weight in weights}
    for step in range(3):  # a refresh, a step on the old inverses, and another refresh
        _, gradients, signals = gradient_cell(*batch(ms, 12, step))
        before = {weight.name: weight.asnumpy().astype(np.float64) for weight in weights}
        directions = {
            w.name: g.asnumpy().copy() for w, g in zip(gradient_cell.weights, gradients, strict=True)
        }
        for layer, x, dout in zip(layers, signals[::2], signals[1::2], strict=True):
            name = layer.get_weight().name
            a, g, gradient = compute_second_moments(
                layer, layer.to_channel_major(x.asnumpy()), layer.to_channel_major(dout.asnumpy())
            )
            # This shows that the probes brought out the layer's real input and output gradient.
            assert measure_difference(directions[name].reshape(gradient.shape), gradient).relative_l2 < 1e-4
            if step != 1:
                kept[name] = np.kron(compute_damped_blocks(g, 8, 0.04), compute_damped_blocks(a, 8, 0.04))
            direction = np.linalg.solve(kept[name], gradient.ravel()).reshape(before[name].shape)
            directions[name] = direction + 0.01 * before[name]
        curvature.update_inverses(step, signals)
        optimizer(ms.mutable(gradients))
        for weight in weights:
            velocities[weight.name] = 0.5 * velocities[weight.name] + directions[weight.name]
            moved = weight.asnumpy() - before[weight.name]
            assert measure_difference(moved, -0.02 * velocities[weight.name]).relative_l2 < 2e-3, (
                step,
                weight.name,
            )


def test_ranks_shares_add_up_to_the_factors_of_the_whole_batch():
    patches, gradients = np.random.default_rng(0).standard_normal((2, 12, 40))
    whole = factors.compute_rank_terms(patches, gradients, ranks=1, global_batch=8, max_width=4)
    parts = zip(np.split(patches, 4, axis=1), np.split(gradients, 4, axis=1), strict=True)
    shares = [factors.compute_rank_terms(a, g, ranks=4, global_batch=8, max_width=4) for a, g in parts]
    np.testing.assert_allclose(np.sum(shares, axis=0), whole)


def test_the_refresh_interval_grows(make_plan):
    thor = make_plan(changes={"thor.interval": 2, "thor.interval_growth": 2}).profile.thor
    assert factors.list_refresh_steps(thor, 31) == {0, 2, 6, 14, 30}


def test_the_trace_rule_refreshes_keeps_and_then_freezes_a_layer(make_plan, ms):
    from st_resnet_4p.training.layers import Dense, Shape
    from st_resnet_4p.training.thor import Curvature

    plan = make_plan("thor", ONE_RANK | {"thor.interval": 1, "thor.interval_growth": 1})
    curvature = Curvature(plan, [Dense(Shape(3, 2))])
    (inverses,) = curvature.inverses.values()
    renewed = []
    for step, trace in enumerate([0, 0, 1, 1.5, 1.505, 2, 2.0001, 9]):
        before = inverses.of_gradients.asnumpy().copy()
        curvature.update_inverses(
            step, [ms.Tensor(np.ones((6, 3), np.float32)), ms.Tensor(np.full((6, 2), trace**0.5, np.float32))]
        )
        renewed.append(not np.array_equal(before, inverses.of_gradients.asnumpy()))
    assert renewed[2:] == [True, True, False, True, False, False]


def test_lars_with_nesterov_equals_a_numpy_calculation(make_plan, ms):
    from st_resnet_4p.training.optimizers import build_momentum_optimizer

    generator = np.random.default_rng(0)
    values = [generator.standard_normal((3, 4)), np.zeros((2, 2)), generator.standard_normal(3)]
    weights = [ms.Parameter(value.astype(np.float32), name=f"w{n}") for n, value in enumerate(values)]
    changes = {"decay": "constant", "weight_decay": 0.1, "lars_coefficient": 0.5}
    optimizer = build_momentum_optimizer(
        make_plan(changes={"momentum": changes}, profile="imagenet"), weights, loss_scale=8.0
    )
    velocities = [0, 0, 0]
    for _ in range(3):
        gradients = [generator.standard_normal(value.shape) for value in values]
        optimizer(ms.mutable(tuple(ms.Tensor(8 * gradient, ms.float32) for gradient in gradients)))
        for n, (value, direction) in enumerate(zip(values, gradients, strict=True)):
            if value.ndim > 1:
                length = np.linalg.norm(value)
                trust = 0.5 * length / (np.linalg.norm(direction) + 0.1 * length) if length else 1
                direction = trust * (direction + 0.1 * value)
            velocities[n] = 0.9 * velocities[n] + direction
            value -= 0.1 * (direction + 0.9 * velocities[n])
            np.testing.assert_allclose(weights[n].asnumpy(), value, atol=1e-5)


@pytest.mark.parametrize("job", ["momentum", "thor"])
def test_the_device_configuration_trains_on_cpu(job, make_plan, ms):
    from st_resnet_4p.training.model_loop import build_model
    from st_resnet_4p.training.network import ResNet

    plan = make_plan(
        job, ONE_RANK | {"data.image_size": 12, "run.amp": "O0"}, profile="imagenet", tier="ascend"
    )
    net = ResNet(plan)
    before = [weight.asnumpy().copy() for weight in net.trainable_params()]
    model = build_model(plan, net)
    for old, weight in zip(before, net.trainable_params(), strict=True):
        np.testing.assert_array_equal(old, weight.asnumpy())
    for _ in range(2):  # the learning rate of the first step can be 0
        model.train_network.set_train()(*batch(ms, 12))
    after = [weight.asnumpy() for weight in net.trainable_params()]
    assert all(np.isfinite(weight).all() for weight in after)
    assert not np.array_equal(before[0], after[0])
