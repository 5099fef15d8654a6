"""Every tolerance that decides a verdict. Unless its comment says otherwise, each limits relative L2
error."""

from tierkit.models.precision import DevicePrecision

# One layer. In float32 a correct layer stays under 2e-6, and the smallest common fault, GELU's tanh
# approximation, gives 1e-4 or more. Other dtypes must be equal.
LAYER = {"float64": 2e-5, "float32": 2e-5, "float16": 5e-3, "bfloat16": 4e-2}
LAYER |= {"complex64": LAYER["float32"], "complex128": LAYER["float64"]}

# Multipliers of LAYER.
MAX_ERROR_MULTIPLIER = 15  # for the largest error relative to the largest value, where rounding has outliers
NOISY_OPERATION_MULTIPLIER = 5
MAX_CANCELLATION_MULTIPLIER = 10  # where a result is much smaller than its operands
PROBE_MULTIPLIER = 3  # probes are small, so their error averages out less
LOSS_MULTIPLIER = 5  # a reduction over all outputs
END_TO_END_MULTIPLIER = 50  # rounding accumulates over a whole model
ISOLATED_LAYER_MULTIPLIER = 10  # a block of several layers, compared by its output
SCENARIO_SCREENING_MULTIPLIER = 1  # above it a scenario is compared layerwise

# The target may be this many times as far from the reference as the reference is from float64.
REFERENCE_ROUNDING_MULTIPLIER = 8
EXTREME_ROUNDING_MULTIPLIER = 10  # of that allowance, in a scenario with extreme values
PROBE_PERTURBATION = 2.0**-20  # relative: a few roundings of a probe's input, or of a constant
MAX_REFERENCE_ROUNDING = 0.01  # on the user's input, no larger error is ever put down to rounding
MAX_END_TO_END_ERROR = 0.02  # above it the verdict is inconclusive even if every layer matches

# MindSpore's float32 tanh is off by up to 1e-4 on CPU. The others amplify the rounding of their input.
NOISY_OPERATIONS = frozenset(
    {
        *("tanh", "mish", "tanhshrink", "sin", "cos", "tan", "cumsum", "cdist"),
        *("lstm", "gru", "rnn", "lstmcell", "grucell", "rnncell"),
    }
)
# The operations that a device may compute in reduced precision, by the family that is measured for them.
DEVICE_FAMILIES = {
    **dict.fromkeys(("linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "einsum", "bilinear"), "matmul"),
    **dict.fromkeys(("multiheadattention", "scaled_dot_product_attention"), "matmul"),
    **dict.fromkeys(("transformerencoderlayer", "transformerdecoderlayer", "transformer"), "matmul"),
    **dict.fromkeys(("conv", "conv1d", "conv2d", "conv3d", "convtranspose"), "convolution"),
    **dict.fromkeys(("lstm", "gru", "rnn", "lstmcell", "grucell", "rnncell"), "recurrent"),
}
_ATTENTION_OPERATIONS = frozenset({"multiheadattention", "scaled_dot_product_attention", "softmax"})
ORDINARY_MAGNITUDE_LOSS = 4  # a signal shrinks by up to this factor at an activation, without cancellation

# Thresholds on the ratio of an error to its tolerance.
DRIFT_RATIO = 1 / 8  # above it a matching tensor is substituted too, so that rounding cannot accumulate
LARGE_ERROR_RATIO = 200  # above it rounding cannot explain the error
VANISHING_FACTOR = 2000  # an error that shrinks by less than this has decayed, and has not been undone
JUMP_FACTOR = 100  # rounding does not grow by this much at one layer

# Gradient faults are large, while a ReLU whose input is nearly zero may correctly go either way.
GRADIENT = 2e-3
GRADIENT_DRIFT = GRADIENT / 100  # above it the reference's gradient is substituted
NEGLIGIBLE_GRADIENT = (
    1e-6  # of the largest gradient norm: a gradient that is zero by symmetry is all rounding
)
WEIGHT_GRADIENT_FLOOR = 0.02  # of the layer's output gradient norm: the smallest norm to judge an error by
RUNNING_STATISTICS = 1e-4

# Relative to the optimizer's change to the weights.
OPTIMIZER_STEP = 1e-3  # each weight, over its elements whose gradient is above ORDINARY_GRADIENT
OPTIMIZER_TOTAL = 1e-2
# nn.Adam adds eps before its bias correction and PyTorch after, which shows only where gradients are tiny.
CLASSIC_ADAM_TOTAL = 0.1
ORDINARY_GRADIENT = 1e-3  # absolute
GRADIENT_NOISE_FLOOR = 1e-4  # of the typical gradient: below it the sign, which Adam amplifies, is rounding
WEIGHT_ROUNDING_PER_STEP = 2e-7

# --precision: the target may be this many times as far from the float32 result as the reference is, or as
# one rounding.
LOW_PRECISION_MULTIPLIER = 5
UNIT_ROUNDOFF = {"float16": 2.0**-11, "bfloat16": 2.0**-8}

# The largest error of a checkpoint's tensor, relative to its largest value.
CHECKPOINT = 1e-6
CHECKPOINT_FLOAT16 = 1e-3

TRUNCATION_TIE = 1e-6  # a float this close to an integer may be truncated either way
SETTING = 1e-6  # between two numeric settings, one of which may have been stored as float32
MOMENTUM_PROBE = 1e-5
DROPOUT_RATE = 1e-5  # absolute, for a rate that is not measured
DROPOUT_RATE_STANDARD_ERRORS = 5

# Distances between samples (`sampling.measure_distance`).
SAMPLE_EQUALITY = 1e-4
SAMPLE_RANDOMNESS = 0.01  # a tensor whose sample moves this far between identical runs is random
LAYOUT_CANDIDATE = 0.02  # a layout within it is compared in full


def get_device_tolerance(precision: DevicePrecision, operations: list[str]) -> float:
    """For a result of these operations; 0 if the device computes them all in float32."""
    families = {DEVICE_FAMILIES[operation] for operation in operations if operation in DEVICE_FAMILIES}
    families |= {"attention"} if _ATTENTION_OPERATIONS.intersection(operations) else set()
    return max(map(precision.get_tolerance, families), default=0)


def get_operation_multiplier(operation: str) -> float:
    return NOISY_OPERATION_MULTIPLIER if operation in NOISY_OPERATIONS else 1
