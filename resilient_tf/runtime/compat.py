"""Every private TensorFlow name that we use, and every difference between its versions."""

from __future__ import annotations

import sys

try:
    import tensorflow
except ModuleNotFoundError as error:
    if error.name != "tensorflow":
        raise
    _wanted = "tensorflow" if sys.version_info >= (3, 8) else "tensorflow==1.15.5 'protobuf<3.21'"
    raise ModuleNotFoundError(
        f"resilient_tf needs TensorFlow 1.15 or later, and {sys.executable} has none. "
        f"Install your own build, or run: pip install {_wanted}",
        name="tensorflow",
    ) from None

VERSION = tuple(int(part) for part in tensorflow.__version__.split(".")[:2])
if VERSION < (1, 15):
    raise ImportError(
        f"resilient_tf needs TensorFlow 1.15 or later, and this is {tensorflow.__version__}. "
        "docs/migration.md gives the way up."
    )

tf = tensorflow.compat.v1
