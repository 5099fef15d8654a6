"""The figures by which two builds are compared."""

from ms_pt_compare import assert_match
from ms_pt_compare.suite import nets
from tierkit import measurements, mindspore_setup
from tierkit.hardware.devices import Tier
from tierkit.marks import runs_on
from tierkit.models.noise import generate_noise
from tierkit.plugin.fixtures import Recorder


@runs_on(level=0)
def test_metrics_of_a_resnet(tier: Tier, record: Recorder) -> None:
    ms = mindspore_setup.start_for_checks(tier.name, tier.device_id)
    from tierkit.device_precision import measure_device_precision

    (build, shape, _), factory = nets.MODELS["resnet"], nets.create_mindspore_factory()
    net, images = build(factory), ms.Tensor(generate_noise(shape, 0))
    error = assert_match(net, build(nets.create_pytorch_factory()), shape).output_error
    assert error
    step_time = measurements.measure_time("ms_pt_compare.step_time", lambda: net(images).asnumpy())
    with mindspore_setup.use_execution_mode("graph"):
        compile_time = measurements.measure_time(
            "ms_pt_compare.compile_time", lambda: build(factory).compile(images)
        )
    record.metric(
        compile_time,
        step_time,
        measurements.create_error_metric("ms_pt_compare.output_error", error.relative_l2),
        measurements.measure_peak_memory("ms_pt_compare.peak_memory"),
    )
    if limits := measure_device_precision().describe_limits():
        record.note(limits)
