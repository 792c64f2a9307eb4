"""What `find_nonfinite` returns."""

from __future__ import annotations

import dataclasses
import linecache
import re
from typing import Any

import numpy as np

_INSTALLED_LIBRARY = re.compile(r"-packages[/\\](tensorflow\w*|tf_slim|(tf_)?keras)[/\\]|^<(frozen|embedded)")


@dataclasses.dataclass(frozen=True)
class TensorStats:
    """A tensor's values in one run. `minimum`, `maximum` and `mean` cover the finite ones."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    nans: int
    infinities: int
    zeros: int
    minimum: float | None
    maximum: float | None
    mean: float | None

    def __str__(self) -> str:
        text = f"{self.name} {self.dtype}{list(self.shape)}: {self.nans} NaN, {self.infinities} infinite"
        if self.mean is None:
            return text
        return f"{text}, {self.zeros} zero, min {self.minimum:g}, max {self.maximum:g}, mean {self.mean:g}"


@dataclasses.dataclass(frozen=True)
class NonFinite:
    """The first op that gave a NaN or an infinity. `str()` of it is a report."""

    op_name: str
    op_type: str
    output: TensorStats
    inputs: tuple[TensorStats, ...]
    """Its numeric inputs, as far as they can be fetched."""
    file: str | None
    """With `line`, the user code that built the op. None for a graph with no record of it."""
    line: int | None

    def __str__(self) -> str:
        lines = [f"{self.op_name} ({self.op_type}) is the first op whose output is not finite."]
        if self.file and self.line:
            lines.append(
                f"  built at {self.file}:{self.line}: {linecache.getline(self.file, self.line).strip()}"
            )
        lines += [f"  output {self.output}", *(f"  input  {each}" for each in self.inputs)]
        return "\n".join(lines)


def as_numbers(value: Any) -> np.ndarray:
    """The value in a type that NumPy's own functions know, which bfloat16 is not."""
    array = np.asarray(value)
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array


def stats_of(tensor: Any, value: Any) -> TensorStats:
    array = as_numbers(value)
    finite = array[np.isfinite(array)]
    finite = (np.abs(finite) if tensor.dtype.is_complex else finite).astype(np.float64)
    nans = int(np.isnan(array).sum())
    return TensorStats(
        tensor.name,
        tensor.dtype.base_dtype.name,
        array.shape,
        nans,
        array.size - finite.size - nans,
        int((finite == 0).sum()),
        *(float(measure(finite)) if finite.size else None for measure in (np.min, np.max, np.mean)),
    )


def source_of_op(op: Any) -> tuple[str | None, int | None]:
    """The innermost frame, outside TensorFlow's own packages, of the stack that built the op."""
    for frame in reversed(list(op.traceback or ())):
        if not _INSTALLED_LIBRARY.search(frame[0]):
            return frame[0], frame[1]
    return None, None
