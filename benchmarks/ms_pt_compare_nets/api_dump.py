"""The peer: troubleshooter's api_dump, which takes one process for each of its three steps.

Usage: api_dump.py pt|ms|compare DIRECTORY PT_CALL MS_CALL SHAPE. Each dump builds only its own net.
"""

import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import floor
import mindspore as ms
import numpy as np
import torch

WEIGHTS = "weights.npz"


def import_migrator() -> Any:
    """troubleshooter 1.0.18 patches two private classes that MindSpore 2.10 no longer has."""
    methods = {name: method for name in dir(ms.Tensor) if callable(method := getattr(ms.Tensor, name))}
    for name in ("__class__", "__init__", "__init_subclass__", "__new__", "__subclasshook__"):
        del methods[name]
    ms.common._stub_tensor = SimpleNamespace(StubTensor=type("StubTensor", (), methods))
    ms.common.api._MindsporeFunctionExecutor = ms.common.api._JitExecutor
    from troubleshooter import migrator

    return migrator


def main(step: str, directory: Path, pt_call: str, ms_call: str, shape: str) -> None:
    migrator = import_migrator()
    if step == "compare":
        migrator.api_dump_compare(str(directory / "pt"), str(directory / "ms"), str(directory / "report"))
        return
    x = floor.generate_input(shape)
    if step == "pt":
        net, x = eval(pt_call, vars(floor.pt_nets)).eval(), torch.from_numpy(x)
        torch.set_grad_enabled(False)
        np.savez(directory / WEIGHTS, **floor.get_weights(net))
    else:
        net, x = eval(ms_call, vars(floor.ms_nets)), ms.Tensor(x)
        floor.load_weights(np.load(directory / WEIGHTS), net)
    (directory / step).mkdir()
    migrator.api_dump_init(net, output_path=str(directory / step))
    migrator.api_dump_start()
    net(x)
    migrator.api_dump_stop()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), *sys.argv[3:])
