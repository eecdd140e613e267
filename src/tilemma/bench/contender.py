"""What takes part in a race."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilemma.formats.dense import Array


@dataclass(frozen=True)
class Contender:
    """One library's way to a product. Work done before `call` is made, such as preparing weights, is not timed."""

    name: str
    call: Callable[[], Any]  # Always a plain function, so that every contender bears the same overhead.
    to_array: Callable[[Any], Array] = np.asarray  # Untimed: makes what `call` returned fit for checking.
    explain: Callable[[], Any] | None = None  # Ours alone: the plan that `call` runs.

    def result(self) -> Array:
        return self.to_array(self.call())
