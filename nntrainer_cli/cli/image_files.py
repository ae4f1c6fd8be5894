"""`infer --masks` and `infer --draw`: they write an image file for each input image."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any, BinaryIO, ClassVar

from nntrainer_cli.compiler.model import CompiledModel
from nntrainer_cli.data import Preprocessing
from nntrainer_cli.errors import InputError
from nntrainer_cli.formats.atomic import atomic_write, get_staged_path, reserve_file
from nntrainer_cli.formats.locks import get_owner_name
from nntrainer_cli.jobs.persistence.inputs import protect_inputs
from nntrainer_cli.jobs.predictions import OutputSchema, Predictions
from nntrainer_cli.jobs.workloads import sections_within
from nntrainer_cli.jobs.writers import Writer
from nntrainer_cli.memory.plan import Plan
from nntrainer_cli.tasks.outputs import OutputColumn


class ImageWriter(Writer):
    """A file for each image, under the name that it has in its input directory."""

    streams = False
    option: ClassVar[str]
    #: What messages call a file, and the model that the option needs.
    noun: ClassVar[str]
    model_description: ClassVar[str]
    #: The type of the data section that reads the images, and the kind of the column that is written.
    section_type: ClassVar[str]
    column_kind: ClassVar[str]

    def __init__(
        self,
        file: BinaryIO,
        schema: OutputSchema,
        directory: Path,
        inputs: Sequence[Path],
        plan: Plan,
        preprocessing: Preprocessing,
    ) -> None:
        super().__init__(file, schema)
        self._section: Any = sections_within(plan).create_section_for(inputs[0], preprocessing)
        self._directory, self._roots = directory, list(filter(os.path.isdir, inputs))

    @classmethod
    def check_directory(cls, directory: Path, model: CompiledModel, inputs: Sequence[Path]) -> None:
        """No existing file is ever replaced: it may be an original, or a mask that was drawn by hand."""
        for path in inputs:
            if model.data.type_of(path) != cls.section_type:
                raise InputError(f"{cls.option} needs {cls.model_description}, and images as input: {path}")
            if Path(os.path.realpath(directory)).is_relative_to(os.path.realpath(path)):
                raise InputError(
                    f"{cls.option} {directory}: lies in the input {path}; choose another directory"
                )
        protect_inputs(directory / f"{cls.noun}.png", cls.option, model)
        reserve_file(directory / f"{cls.noun}.png", cls.option, with_subdirectories=True)
        if any(not get_owner_name(path.name) for path in directory.iterdir()):
            cause = f"expected a new or empty directory, so that no {cls.noun} is replaced"
            raise InputError(f"{cls.option} {directory}: {cause}")

    def _get_name(self, image: Path) -> Path:
        return image.with_suffix(".png")

    def _write_image(self, file: IO[bytes], image: Path, value: Any, column: OutputColumn) -> None:
        raise NotImplementedError

    def write(self, batch: Predictions) -> None:
        column = self.schema.find_column(self.column_kind)
        if column is None:
            raise InputError(f"{self.option}: the model's first output has no {self.section_type}")
        for location, value in zip(batch.locations, batch[column.name], strict=True):
            image = Path(location.file)
            root = next(filter(image.is_relative_to, self._roots), image.parent)
            path = self._directory / self._get_name(image.relative_to(root))
            if get_staged_path(path).exists():
                raise InputError(
                    f"{image}: its {self.noun} would replace that of another image, {path}; rename one"
                )
            with atomic_write(path) as file:
                self._write_image(file, image, value, column)
            self.samples += 1


class MaskWriter(ImageWriter):
    option, noun, model_description = "--masks", "mask", "a model with 'loss = cross_pixel'"
    section_type, column_kind = "masks", "mask"

    def _write_image(self, file: IO[bytes], image: Path, value: Any, column: OutputColumn) -> None:
        self._section.write_mask(file, image, value, column.shape[2])


class DrawingWriter(ImageWriter):
    """The copy of a JPEG is a JPEG, and that of any other image a PNG."""

    option, noun, model_description = "--draw", "copy", "a model with a 'detection' layer"
    section_type, column_kind = "boxes", "records"

    @staticmethod
    def _is_jpeg(image: Path) -> bool:
        return image.suffix.lower() in (".jpg", ".jpeg", ".jfif")

    def _get_name(self, image: Path) -> Path:
        return image if self._is_jpeg(image) else super()._get_name(image)

    def _write_image(self, file: IO[bytes], image: Path, value: Any, column: OutputColumn) -> None:
        self._section.write_drawing(file, image, value, "JPEG" if self._is_jpeg(image) else "PNG")
