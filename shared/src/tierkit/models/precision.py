"""The tolerances that follow from a device's measured error in float32."""

from dataclasses import dataclass, field

_FLOAT32_ERROR = 5e-6  # up to here an operator computes in float32
_ERROR_MULTIPLIER = 5  # other shapes and values round worse than the measured ones
_MAX_TOLERANCE = 4e-3  # a larger error is a fault of the device, not its number format


@dataclass(frozen=True)
class DevicePrecision:
    errors: dict[str, float] = field(default_factory=dict)
    """The relative L2 distance from float64 of "matmul", "convolution" and "recurrent"."""
    description: str | None = None
    """For a cause other than the device."""

    def get_tolerance(self, family: str) -> float:
        """0 where the device keeps float32, so that a check's own tolerance applies."""
        error = self.errors.get(family, 0)
        return 0.0 if error <= _FLOAT32_ERROR else min(error * _ERROR_MULTIPLIER, _MAX_TOLERANCE)

    @property
    def max_tolerance(self) -> float:
        return max(map(self.get_tolerance, self.errors), default=0)

    def describe_limits(self) -> str | None:
        """None if the device keeps float32 everywhere."""
        parts = [
            f"{family} {self.get_tolerance(family):.1e} (measured error {error:.1e})"
            for family, error in self.errors.items()
            if self.get_tolerance(family)
        ]
        if self.description or not parts:
            return self.description
        return (
            f"This device computes in reduced precision, so the tolerances are: {', '.join(parts)}. "
            "Smaller differences in those operators were not checked; run this check on CPU too."
        )


FLOAT16_ATTENTION = DevicePrecision(
    {"attention": 2.0**-10},
    f"The port passes float16 to a fused attention operator, so the tolerance there is {_MAX_TOLERANCE:.0e}. "
    "Smaller differences in attention were not checked, nor in results of several layers, such as gradients.",
)
