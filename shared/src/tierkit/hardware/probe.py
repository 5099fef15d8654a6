"""`python -m tierkit.hardware.probe FRAMEWORK TIER CARD` runs one operator there, or exits with the
reason."""

import os
import sys

from tierkit import mindspore_setup
from tierkit.mindspore_setup import DRY_RUN_VARIABLE


def _multiply_matrices(framework: str, tier: str, device: int) -> float:
    if framework == "mindspore":
        ms = mindspore_setup.start_mindspore(tier, device)
        two = ms.Tensor([[2.0]], ms.float32)
        return float(ms.ops.matmul(two, two).asnumpy().item())
    import tensorflow as tf

    if tier != "gpu" or device >= len(tf.config.list_physical_devices("GPU")):
        raise RuntimeError("it lists no such device")
    tf.config.set_soft_device_placement(False)
    with tf.device(f"/GPU:{device}"):
        return float(tf.matmul([[2.0]], [[2.0]]).numpy().item())


if __name__ == "__main__":
    try:
        product = _multiply_matrices(sys.argv[1], sys.argv[2], int(sys.argv[3]))
    except Exception as error:
        sys.exit(str(error).strip().partition("\n")[0])
    sys.exit(0 if product == 4 or DRY_RUN_VARIABLE in os.environ else f"it computed 2 * 2 as {product}")
