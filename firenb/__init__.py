"""Fire and smoke detection: `load` runs a trained model, `build` makes an untrained network."""

import os
from typing import TYPE_CHECKING, Any

from .infer.output import to_dataframe
from .infer.predictor import load

if TYPE_CHECKING:
    from .models.registry import build

__all__ = ["build", "load", "to_dataframe"]

# OpenMP reads this when torch is imported. By default its threads spin while they wait for one that has lost its core
# to other work, and a training step then takes dozens of times as long.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


def __getattr__(name: str) -> Any:
    if name == "build":  # on demand, because it imports torch
        from .models.registry import build

        return build
    raise AttributeError(f"module 'firenb' has no attribute {name!r}")
