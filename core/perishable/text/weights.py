"""The weights of the linear and kernel models on top of the pretrained ones. See scripts/train_text.py."""

from functools import cache
from importlib.resources import files

import numpy as np
from numpy.typing import ArrayLike

from perishable.embedders import Vectors
from perishable.facts.arrays import Floats

EXAMPLE_SCALE = 127  # the half-life model's example vectors are stored as 8-bit integers


@cache
def load_weights() -> dict[str, Vectors]:
    """Return the packaged arrays by name."""
    weights: dict[str, Vectors] = {}
    for file_name in ("half_life.npz", "selection.npz"):
        with files("perishable.text").joinpath(file_name).open("rb") as file, np.load(file) as archive:
            weights |= {name: array.astype(np.float32) for name, array in archive.items()}
    weights["examples"] /= EXAMPLE_SCALE
    return weights


def apply_linear_model(name: str, features: ArrayLike) -> Floats:
    """Return `features @ weights + bias` for the array `name`, whose last row is the bias."""
    weights = load_weights()[name]
    return np.asarray(np.asarray(features) @ weights[:-1] + weights[-1], np.float64)
