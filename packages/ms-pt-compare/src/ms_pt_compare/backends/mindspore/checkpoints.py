"""`CheckpointStore` for MindSpore. Neither .ckpt nor .safetensors holds a pickle."""

from pathlib import Path
from typing import Any

import mindspore as ms
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from ms_pt_compare.backends.mindspore.model import MindSporeModel
from ms_pt_compare.numerics.sampling import Array
from tierkit.errors import InputError
from tierkit.mindspore_support.tensors import view_tensor

# mindone's `from_pretrained` refuses the format "ms", which `save_checkpoint` writes.
_METADATA = {"format": "np", "framework": "mindspore"}


def _load_tensors(path: Path) -> dict[str, Any]:
    try:
        return ms.load_checkpoint(str(path), format=path.suffix[1:])
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        raise InputError(f"cannot read the checkpoint {path}: {first_line}") from None


class MindSporeCheckpoints:
    def __init__(self, model: MindSporeModel):
        self._model = model

    def get_checkpoint_key(self, weight_name: str) -> str:
        """What `load_param_into_net` looks for."""
        return getattr(self._model.tensors[weight_name], "name", None) or weight_name

    def read_checkpoint(self, path: Path) -> dict[str, Array]:
        return {
            key: view_tensor(value)
            for key, value in _load_tensors(path).items()
            if isinstance(value, ms.Tensor)
        }

    def write_checkpoint(self, path: Path) -> None:
        tensors = {self.get_checkpoint_key(name): tensor for name, tensor in self._model.tensors.items()}
        if path.suffix == ".safetensors":
            arrays = {key: np.asarray(tensor.asnumpy(), order="C") for key, tensor in tensors.items()}
            save_file(arrays, path, _METADATA)
        else:
            ms.save_checkpoint([{"name": key, "data": tensor} for key, tensor in tensors.items()], str(path))

    def load_checkpoint(self, path: Path) -> None:
        ms.load_param_into_net(self._model.net, _load_tensors(path), strict_load=True)

    def is_model_checkpoint(self, path: Path) -> bool:
        try:
            if path.suffix == ".safetensors":  # a PyTorch checkpoint can have the same names
                with safe_open(path, "numpy") as file:
                    metadata = file.metadata() or {}
                    if metadata != _METADATA and metadata.get("format") != "ms":
                        return False
            arrays = self.read_checkpoint(path)
        except (InputError, SafetensorError):
            return False
        expected_shapes = {
            self.get_checkpoint_key(name): weight.shape for name, weight in self._model.weights.items()
        }
        return {
            key: array.shape for key, array in arrays.items() if array.dtype.kind == "f"
        } == expected_shapes
