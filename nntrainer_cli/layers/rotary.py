"""The keys of rotary position embeddings, and the frequencies that they give."""

import math
from dataclasses import replace
from typing import Literal

import numpy as np

from nntrainer_cli.config.properties import prop
from nntrainer_cli.graph.context import InitContext, RunContext
from nntrainer_cli.graph.layer import Layer
from nntrainer_cli.ops.rotary import RotaryEmbedding, compute_base_frequencies
from nntrainer_cli.ops.tensor import Array, Tensor


def compute_kept_fractions(theta: float, rotary_width: int, bands: tuple[float, ...], ramp: str) -> Array:
    """Return each unscaled frequency's weight: 0 below `low` rotations in `span` positions, 1 above `high`.

    In between, Llama 3's weight is linear in the rotations, and YaRN's in the index of the frequency.
    """
    low, high, span = bands
    if ramp == "llama3":
        rotations = span * compute_base_frequencies(theta, rotary_width) / (2 * np.pi)
        fractions: Array = (rotations - low) / (high - low)
        return fractions.clip(0, 1)
    first, last = (rotary_width / 2 * math.log(span / (2 * math.pi * each), theta) for each in (high, low))
    if ramp == "yarn":
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, rotary_width - 1)
    fractions = 1 - (np.arange(rotary_width // 2) - first) / (last - first or 0.001)
    return fractions.clip(0, 1)


class RotaryLayer(Layer):
    """A layer that may rotate its queries and keys."""

    rope_theta: float | None = prop(
        None,
        above=0,
        doc="Apply rotary position embeddings: in each head of queries and keys, columns i and i + R/2 rotate by "
        "rope_theta^(-2i/R) for each position.",
    )
    rope_width: int | None = prop(
        None, min=2, doc="Rotate only this many leading columns of a head, R. The default is all."
    )
    rope_fraction: float = prop(
        1.0,
        min=0,
        max=1,
        doc="Keep this fraction of the rotary frequencies, the highest, and set the others to 0.",
    )
    rope_factor: float = prop(1.0, above=0, doc="Divide the rotary frequencies by this factor.")
    rope_bands: tuple[float, ...] = prop(
        (),
        above=0,
        doc="Set `low, high, span`: the division by `rope_factor` fades out between frequencies of `low` and of "
        "`high` rotations in `span` positions.",
    )
    rope_ramp: Literal["llama3", "yarn", "yarn_unrounded"] = prop(
        "llama3",
        doc="Fade across `rope_bands` as Llama 3 does, or as YaRN does, with or without rounding its ends to whole "
        "indices.",
    )
    rope_divisors: tuple[float, ...] = prop(
        (), above=0, doc="Divide each of the R/2 rotary frequencies by its own value."
    )
    rope_long_divisors: tuple[float, ...] = prop(
        (),
        above=0,
        doc="Replace `rope_divisors` in a text of more than `rope_short_length` tokens (LongRoPE).",
    )
    rope_short_length: int = prop(
        0, min=0, max=2**31 - 1, doc="Use `rope_long_divisors` in texts of more tokens than this."
    )
    rope_amplitude: float = prop(1.0, above=0, doc="Multiply the rotated columns by this factor.")
    rope_query_growth: tuple[float, ...] = prop(
        (),
        above=0,
        doc="Set `beta, span`: multiply the queries by 1 + beta * log(1 + floor(position / span)).",
    )

    @property
    def long_text_threshold(self) -> int:
        return self.rope_short_length

    def get_rotation_settings(self) -> tuple[object, ...]:
        return tuple(getattr(self, name) for name in self.properties() if name.startswith("rope_"))

    def compute_frequencies(self, head_width: int, is_long: bool = False) -> Array:
        assert self.rope_theta
        width = self.rope_width or head_width
        kept = (
            compute_kept_fractions(self.rope_theta, width, self.rope_bands, self.rope_ramp)
            if self.rope_bands
            else 0
        )
        frequencies: Array = compute_base_frequencies(self.rope_theta, width) * (
            kept + (1 - kept) / self.rope_factor
        )
        frequencies /= (self.rope_long_divisors if is_long else self.rope_divisors) or 1
        frequencies[int(self.rope_fraction * width // 2) :] = 0
        return frequencies

    def _check_rotation(self, head_width: int) -> None:
        width = self.rope_width or head_width
        if width > head_width or (self.rope_width and width % 2):
            raise self.error("rope_width", f"expected an even number of at most {head_width}, the head width")
        if width % 2:
            raise self.error("rope_theta", f"needs heads of an even width, not {head_width}")
        if self.rope_bands and not (len(self.rope_bands) == 3 and self.rope_bands[0] < self.rope_bands[1]):
            raise self.error(
                "rope_bands", "expected 'low, high, span' with low below high, such as 1, 4, 8192"
            )
        if self.rope_ramp != "llama3" and not (self.rope_bands and self.rope_theta != 1):
            raise self.error("rope_ramp", "needs 'rope_bands', and a 'rope_theta' other than 1")
        for name in ("rope_divisors", "rope_long_divisors"):
            if len(getattr(self, name)) not in (0, width // 2):
                raise self.error(name, f"expected {width // 2} values, one for each rotated pair of columns")
        if bool(self.rope_long_divisors) != bool(self.rope_short_length):
            raise self.error(None, "needs both 'rope_long_divisors' and 'rope_short_length', or neither")
        growth = self.rope_query_growth
        if growth and not (len(growth) == 2 and growth[1].is_integer() and growth[1] < 2**31):
            raise self.error(
                "rope_query_growth", "expected 'beta, span' with an integer span, such as 0.1, 16384"
            )

    def finalize_rotation(self, ctx: InitContext, head_width: int) -> None:
        if not self.rope_theta:
            for name in (name for name in self.properties() if name.startswith("rope_") and self.given(name)):
                raise self.error(name, "has no meaning without 'rope_theta'")
            return
        self._check_rotation(head_width)
        if self.rope_factor != 1 or self.rope_fraction != 1 or self.rope_divisors or self.rope_long_divisors:
            table = self.compute_frequencies(head_width).tolist()
            table += (
                self.compute_frequencies(head_width, is_long=True).tolist() if self.rope_short_length else []
            )
            ctx.request_state("frequencies", (len(table),), tuple(table))

    def rotate(self, ctx: RunContext, x: Tensor, head_width: int, steps: int, is_query: bool) -> Tensor:
        if not self.rope_theta:
            return x
        kernel = RotaryEmbedding(
            head_width,
            self.rope_width or head_width,
            self.rope_theta,
            steps,
            self.rope_amplitude,
            self.rope_short_length,
        )
        if is_query and self.rope_query_growth:
            kernel = replace(
                kernel, growth=self.rope_query_growth[0], growth_span=int(self.rope_query_growth[1])
            )
        positions, lengths = (ctx.tokens.positions, ctx.tokens.lengths) if ctx.tokens else (None, None)
        return kernel(x, positions, ctx.optional_weight("frequencies"), lengths)
