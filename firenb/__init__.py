"""Fire and smoke detection: `load` runs a trained model, `build` makes an untrained network."""

from typing import TYPE_CHECKING, Any

from .infer.predictor import load

if TYPE_CHECKING:
    from .models.registry import build

__all__ = ["build", "load"]


def __getattr__(name: str) -> Any:
    if name == "build":  # on demand, because it imports torch
        from .models.registry import build

        return build
    raise AttributeError(f"module 'firenb' has no attribute {name!r}")
