"""A trained network that sets the weight and the backward shift of a question's time encoding."""

import os
from dataclasses import asdict, dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from perishable.facts.arrays import Floats
from perishable.history import archive

type Phasors = NDArray[np.complex128]


@dataclass(frozen=True, eq=False)
class Projection:
    """Scales and rotates each phasor of a question: `phasor * (1 + output @ tanh(hidden @ abs(phasors)))`.

    The magnitudes encode the length of the period but not its position, so the result applies to any year.
    Documents are not projected, so training never invalidates an index.
    """

    hidden: Floats
    output: Floats

    @property
    def waves(self) -> int:
        return len(self.output) // 2

    def __call__(self, means: Phasors) -> Phasors:
        change = np.tanh(abs(means) @ self.hidden.T) @ self.output.T
        return np.asarray(means * (1 + change.view(np.complex128)), np.complex128)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the weights to `path` atomically."""
        archive.write_archive(path, "Projection", archive.Archive(model=asdict(self)))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Return the projection that `save` wrote to `path`."""
        return cls(**archive.read_archive(path, "Projection").model)
