"""The factories that ms-pt-compare's workers load."""

import sys
from typing import Any

sys.modules["torchvision"] = sys.modules["timm"] = None  # transformers would import them


def build_reference(name: str) -> Any:
    return _build_model(name, "")


def build_target(name: str) -> Any:
    return _build_model(name, "mindone.")


def _build_model(name: str, prefix: str) -> Any:
    import importlib

    from sweep import diffusers_models, transformers_models

    if name in diffusers_models.MODELS:
        return getattr(importlib.import_module(f"{prefix}diffusers"), name)(
            **diffusers_models.MODELS[name][0]
        )
    model_type = getattr(importlib.import_module(f"{prefix}transformers"), name)
    return model_type(transformers_models.create_config(name))
