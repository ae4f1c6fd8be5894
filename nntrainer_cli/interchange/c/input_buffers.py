"""The C rule of each transform: constant tables, which library/input_buffers.c, table.c and predict.c interpret."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import assert_never

from nntrainer_cli.config.values import Dims
from nntrainer_cli.data.features.column_transforms import (
    ColumnTransform,
    Cyclic,
    EncodeColumns,
    Identity,
    MissingIndicator,
    OneHot,
    PiecewiseLinear,
)
from nntrainer_cli.data.features.transforms import (
    ModelTransforms,
    Reshape,
    Standardize,
    Transform,
    find_transform,
)
from nntrainer_cli.interchange.c import text
from nntrainer_cli.interchange.c.codes import Codes
from nntrainer_cli.memory.plan import Plan


@dataclass(frozen=True)
class InputBuffer:
    """As `InputBuffer` in library/plan.h."""

    layer: str
    standardize: Standardize
    first: int = 0
    may_mask: bool = False
    index_limit: int = 0
    #: Positions, each with its limit.
    indices: Sequence[tuple[int, int]] = ()
    #: Set if the arena holds the input as int8 codes.
    codes: Codes | None = None
    #: Whether the arena holds only a reader of the clip (compiler/framed_audio.py).
    is_streamed: bool = False

    @property
    def dims(self) -> Dims:
        return self.standardize.dims

    def _format_operand(self, values: Sequence[float]) -> str:
        run = self.dims.size // len(values) if self.standardize.is_per_channel(values) else 1
        return f"{{(const float[]){text.braces(map(text.single, values))}, {len(values)}, {run}}}"

    def entry(self, offset: object) -> str:
        fields = [f"LAYER({text.string(self.layer)}) .first = {self.first}", f".size = {self.dims.size}"]
        fields += [f".offset = {offset}", f".scale = {text.single(self.standardize.scale)}"]
        for name, values in (("mean", self.standardize.mean), ("std", self.standardize.std)):
            if values:
                fields.append(f"\n     .{name} = {self._format_operand(values)}")
        fields += [".is_streamed = true"] if self.is_streamed else []
        fields += [".may_mask = true"] if self.may_mask else []
        fields += [f".index_limit = {self.index_limit}"] if self.index_limit else []
        if self.indices:
            listed = text.braces(map(text.braces, self.indices))
            fields += [f"\n     .indices = (const IndexAt[]){listed}", f".index_count = {len(self.indices)}"]
        fields += [f"\n     .codes = {self.codes.format_entry()}"] if self.codes else []
        return text.braces(fields).replace(", \n", ",\n")


def _get_standardize(transforms: Sequence[Transform]) -> Standardize:
    """Return the last transform. Those before it run in `model_encode`, which the caller invokes."""
    assert isinstance(transforms[-1], Standardize)
    return transforms[-1]


def get_input_buffers(
    plan: Plan, transforms: ModelTransforms, labels_are_inputs: bool
) -> tuple[list[InputBuffer], list[InputBuffer]]:
    """Return the buffers of the inputs and those of the labels."""
    signature = plan.model.signature
    if plan.workload.tokens:
        [(name, use)], length = signature.indices.items(), plan.model.settings.max_length
        tokens = InputBuffer(name, Standardize(Dims(1, 1, length)), index_limit=use.limit)
        return [tokens], [replace(tokens, layer=next(iter(signature.labels)), first=length)]
    starts = accumulate(
        (dims.size for dims in (*signature.inputs.values(), *signature.labels.values())), initial=0
    )
    inputs = [
        InputBuffer(
            name,
            _get_standardize(own),
            next(starts),
            may_mask=len(signature.inputs) > 1,
            index_limit=signature.indices[name].limit if name in signature.indices else 0,
            indices=[(int(at), use.limit) for ats, use in signature.index_parts.get(name, ()) for at in ats],
        )
        for name, own in zip(signature.inputs, transforms.inputs, strict=True)
    ]
    if labels_are_inputs:
        return inputs, [replace(inputs[0], layer=name) for name in signature.labels]
    labels = zip(signature.labels, transforms.labels, strict=True)
    return inputs, [InputBuffer(name, _get_standardize(own), next(starts)) for name, own in labels]


def _get_encodings(transform: ColumnTransform) -> list[tuple[object, ...]]:
    """Return an `Encoding` of library/plan.h for each output of `transform`."""
    match transform:
        case Identity(column):
            return [("IDENTITY", column)]
        case MissingIndicator(column):
            return [("IS_MISSING", column)]
        case OneHot(column, width):
            return [("EQUALS", column, index) for index in range(width)]
        case PiecewiseLinear(column, width):
            ramps = [("RAMP", column, *map(text.double, interval)) for interval in transform.intervals]
            return [*ramps, *[("ALWAYS_ZERO", column)] * (width - len(ramps))]
        case Cyclic(column, period):
            return [("SINE", column, 0, period), ("COSINE", column, 0, period)]
    assert_never(transform)


def generate_table_lines(transforms: Sequence[Transform], prefix: str) -> Iterator[str]:
    """Yield the definitions that `model_encode` reads, if `transforms` encode columns."""
    table, reshape = find_transform(transforms, EncodeColumns), find_transform(transforms, Reshape)
    if not (table and reshape):
        return
    encodings = (each for transform in table.transforms for each in _get_encodings(transform))
    yield from text.array("static const Encoding encodings[]", map(text.braces, encodings))
    fill = (
        f"(const double[]){text.braces(map(text.double, table.fill_values))}" if table.fill_values else "NULL"
    )
    yield f"const Table {prefix}_table = {{encodings, COUNT(encodings), {fill}, {int(reshape.channels_last)}}};"
    yield ""
    yield from text.array(f"const char *const {prefix}_features[]", map(text.string, table.column_names))
    index_names = ["NULL"] * len(table.column_names)
    for transform in table.transforms:
        if isinstance(transform, OneHot):
            names = text.braces([*map(text.string, transform.names), "NULL"])
            index_names[transform.column] = f"(const char *const[]){names}"
    yield from text.array(f"const char *const *const {prefix}_categories[]", index_names)
