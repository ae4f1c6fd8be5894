"""The specification of a weight, and its initial values."""

import math
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from nntrainer_cli.ops import random
from nntrainer_cli.ops.encoding import Encoding
from nntrainer_cli.ops.tensor import Array, Shape

Initializer = Literal[
    "zeros",
    "ones",
    "none",
    "lecun_normal",
    "lecun_uniform",
    "xavier_normal",
    "xavier_uniform",
    "he_normal",
    "he_uniform",
]


@dataclass(eq=False)
class Weight:
    """Holds no values. Layers that share a weight hold the same object."""

    name: str  # "scope:role", where the scope is `shared_from` or the layer's name
    shape: Shape  # as declared, which is how files hold it
    initializer: Initializer | float | tuple[float, ...]
    fans: tuple[int, int]
    trainable: bool  # whether the optimizer updates it
    learnable: bool  # False for what no optimizer ever touches, such as moving statistics
    l2norm: float = 0.0
    decay: float = 0.0
    clip: float = 0.0  # the limit on the global norm; 0 keeps the weight out of clipping
    is_filter: bool = False  # a convolution filter, whose order in memory is the engine's choice
    storage: str = "FP32"  # a key of QUANTIZATION_TYPES
    #: For an int8 layer's codes, QINT8 or QINT8_AXIS0, and for its bias F64: how files hold it, whatever `storage` is.
    file_type: str | None = None
    #: Under FAKE_INT8, if layers see it rounded to int8 codes: the axis of its output channels.
    rounded_axis: int | None = None
    saved: bool = True  # False for state that weight files do not hold
    #: The layers that use it, in sorted order, each with whether it asks for the weight to be trained.
    users: dict[str, bool] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def role(self) -> str:
        return self.name.partition(":")[2]

    @property
    def is_adapter(self) -> bool:
        """Whether it is part of a LoRA correction, which changes no output until it is trained."""
        return self.role in ("loraA", "loraB")

    @property
    def has_int8_codes(self) -> bool:
        return self.file_type not in (None, "F64")

    @property
    def owner(self) -> str:
        return next(iter(self.users))

    def get_int8_encoding(self) -> Encoding | None:
        return Encoding(str(self.file_type), self.shape) if self.has_int8_codes else None

    @property
    def is_literal(self) -> bool:
        """Whether it is a constant table that follows from its layer's keys, so that no file holds it."""
        return isinstance(self.initializer, tuple)

    def initial_values(self, seed: int, start: int, count: int) -> Array:
        """Elements `start` to `start + count`, in declared order. They depend on the seed and the name alone."""
        if isinstance(self.initializer, tuple):
            return np.array(self.initializer[start : start + count], np.float32)
        if not isinstance(self.initializer, str):
            return np.full(count, self.initializer, np.float32)
        family, _, distribution = self.initializer.partition("_")
        if not distribution:
            return np.full(count, family == "ones", np.float32)
        fan_in, fan_out = self.fans
        variance = {"lecun": 1 / fan_in, "xavier": 2 / (fan_in + fan_out), "he": 2 / fan_in}[family]
        key = random.make_key(seed, self.name)
        if distribution == "normal":
            values: Array = random.normal(key, start, count) * math.sqrt(variance)
            return values
        # NNTrainer's lecun_uniform has a third of the usual variance, and models were tuned with it.
        limit = math.sqrt(variance if family == "lecun" else 3 * variance)
        uniform_values: Array = (random.uniform(key, start, count) - 0.5) * (2 * limit)
        return uniform_values


def fits_shape(stored: Shape, shape: Shape, is_filter: bool) -> bool:
    """Whether a tensor of a file is meant for this shape. Axes of size 1 may be absent or added, but not moved."""
    if is_filter and len(stored) >= 2:
        return (*stored[:2], *(1,) * (len(shape) - len(stored)), *stored[2:]) == shape
    if len(stored) == len(shape):
        return stored == shape
    return [size for size in stored if size != 1] == [size for size in shape if size != 1]


def default_fans(shape: Shape) -> tuple[int, int]:
    """NNTrainer's rule, on the shape filled to four axes from the left."""
    b, c, h, w = (1,) * (4 - len(shape)) + shape[-4:]
    if b * c == 1:
        return (w, w) if h == 1 else (h, w)
    return c * h * w, b * h * w
