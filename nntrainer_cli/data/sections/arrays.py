"""What the sections of binary files share: matching their arrays to the model's inputs and labels."""

from collections.abc import Collection
from contextlib import ExitStack, suppress
from dataclasses import replace

import numpy as np

from nntrainer_cli.config.values import Dims, split_list
from nntrainer_cli.data.dataset import Dataset
from nntrainer_cli.data.disk_arrays import DiskArray
from nntrainer_cli.data.features.array import ArrayFeature
from nntrainer_cli.data.features.class_id import ClassIdFeature
from nntrainer_cli.data.features.feature import Feature
from nntrainer_cli.data.features.scaling import Scaling
from nntrainer_cli.data.features.transforms import Standardize
from nntrainer_cli.data.fields import Field
from nntrainer_cli.data.keys.common import ArrayKeys
from nntrainer_cli.data.sections.inheritance import resolve_pixel_scale
from nntrainer_cli.data.sections.section import DataSection
from nntrainer_cli.errors import NNTrainerError, quietly, warn
from nntrainer_cli.ops.tensor import Array, Shape


def _squeeze(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def _fits(shape: Shape, dims: Dims, channels_last: bool) -> bool:
    """Whether samples of `shape`, with as many values as `dims`, can only mean one thing: equal, or one is flat."""
    expected = _squeeze((dims.height, dims.width, dims.channel) if channels_last else dims)
    return _squeeze(shape) == expected or len(_squeeze(shape)) <= 1 or len(expected) <= 1


class ArraySection(ArrayKeys, DataSection):
    def check(self) -> None:
        super().check()
        label, dims = next(iter(self.signature.labels.items()), ("", None))
        if self.given("label_mean") or self.given("label_std"):
            key = "label_mean" if self.given("label_mean") else "label_std"
            if not dims or self.signature.accepts_class_indices(label):
                raise self.error(key, "is for a regression, such as one with 'loss = mse'")
            if {len(self.label_mean), len(self.label_std)} not in ({1}, {dims.size}):
                raise self.error(
                    key, f"give both 'label_mean' and 'label_std', with 1 or {dims.size} values each"
                )

    def _check_shape(self, array: DiskArray, dims: Dims, what: str) -> bool:
        """Reject samples that do not fit `dims`. Returns whether their channels come last."""
        shape, channels_last = array.shape, self.layout == "NHWC"
        hint = ""
        if array.size == dims.size:
            if _fits(shape, dims, channels_last):
                return channels_last and dims.channel > 1
            if _fits(shape, dims, not channels_last):
                if not self.split_name:  # There is no section to write the key in, and only one reading.
                    return not channels_last
                hint = f"; set 'layout = {'NCHW' if channels_last else 'NHWC'}'"
        raise array.origin.error(
            f"a sample has the shape {shape} ({array.size} values), but the model's {what} is {dims} "
            f"({dims.size} values){hint}"
        )

    def _create_input(self, array: DiskArray, name: str, is_labelled: bool) -> Field:
        dims = self.signature.inputs[name]
        if not is_labelled and array.samples * array.size == dims.size:  # One sample, without an axis for it.
            array = replace(array, samples=1, shape=_squeeze((array.samples, *array.shape)))
        feature = ArrayFeature(
            dims,
            self.create_scaling(name),
            channels_last=self._check_shape(array, dims, f"input '{name}'"),
            allows_mask=len(self.signature.inputs) > 1,
        )
        return Field(array, feature)

    def create_dataset(self, inputs: list[DiskArray], labels: list[DiskArray], files: ExitStack) -> Dataset:
        """Return the set of these arrays, which are in the model's order, after validating every value."""
        if inputs[0].dtype == "uint8" and isinstance(
            self.adopted.get_input("image").get("pixel_scale"), tuple
        ):
            self.adopt(resolve_pixel_scale(self, self.adopted))
        named = {}
        for array, name in zip(inputs, self.signature.inputs, strict=True):
            named[f"input {name}"] = self._create_input(array, name, bool(labels))
        for array, name in zip(labels, self.signature.labels, strict=False):
            named[f"label {name}"] = Field(array, self._create_label(array, name))
        fields = list(named.values())
        first = fields[0].array
        for array in (field.array for field in fields if field.array.samples != first.samples):
            raise array.origin.error(
                f"has {array.samples} samples, but {first.origin.name} has {first.samples}"
            )
        checksums = {name: field.validate() for name, field in named.items()}
        for field in fields if self.is_training else ():
            label, output_count = field.feature, field.dims.width
            if isinstance(label, ClassIdFeature) and label.max_id + 1 < output_count:
                cause = f"the labels use only the first {label.max_id + 1} classes"
                warn(field.array.origin.about(f"the model has {output_count} outputs, but {cause}"))
        return Dataset(fields[: len(inputs)], fields[len(inputs) :], files, checksums=checksums)

    def read_label_sizes(self, files: ExitStack) -> list[int]:
        """The number of values in a sample of each label, from the files' headers alone."""
        raise NotImplementedError

    def get_dense_labels(self) -> Collection[str]:
        with suppress(NNTrainerError), quietly(), ExitStack() as files:
            sizes = zip(self.signature.labels.items(), self.read_label_sizes(files), strict=False)
            return [name for (name, dims), size in sizes if size == dims.size]
        return ()

    def _get_renumbering(self) -> Array | None:
        """For each class id of the file, the output of that class. None if they are the same."""
        own = list(self.classes)
        if self.given("classes"):
            own = split_list(self.section.text("classes"))
        elif "fit" in self.adopted.get_input(
            "image"
        ):  # Directories named by number may have been put in another order.
            own = [str(index) for index in range(len(own))]
        if own == list(self.classes) or sorted(own) != sorted(self.classes):
            return None
        outputs = {name: index for index, name in enumerate(self.classes)}
        return np.array([outputs[name] for name in own])

    def _create_label(self, array: DiskArray, name: str) -> Feature:
        dims = self.signature.labels[name]
        renumbering = self._get_renumbering() if name == next(iter(self.signature.labels)) else None
        if array.size * dims.width == dims.size and (dims.width > 1 or renumbering is not None):
            return ClassIdFeature(dims, renumbering)
        if renumbering is not None:
            raise array.origin.error(
                f"the weights have their classes in another order ({', '.join(self.classes):.200}); "
                "give the labels as class numbers, or list 'classes' and the labels in that order"
            )
        channels_last = self._check_shape(array, dims, f"label '{name}'")
        is_first = name == next(iter(self.signature.labels))
        scaling = Scaling(Standardize(dims, 1.0, self.label_mean, self.label_std)) if is_first else None
        is_probability = self.signature.head(name) != "values"
        return ArrayFeature(dims, scaling, channels_last=channels_last, is_probability=is_probability)
