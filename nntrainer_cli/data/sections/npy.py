"""`type = numpy`: finding the model's arrays in NumPy's files."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from nntrainer_cli.config.properties import prop
from nntrainer_cli.data.dataset import Dataset, Signature
from nntrainer_cli.data.disk_arrays import DiskArray
from nntrainer_cli.data.sections.arrays import ArraySection
from nntrainer_cli.data.sections.registry import register_section
from nntrainer_cli.data.sources.npy import Archive, is_archive, open_npy
from nntrainer_cli.errors import suggest, warn
from nntrainer_cli.system import overheads
from nntrainer_cli.system.file_status import same_file

_USUAL_NAMES = {
    "inputs": ("x", "inputs", "input", "images", "image", "features", "data"),
    "labels": ("y", "labels", "label", "targets", "target"),
}
_SPLIT_WORDS = {"train": ("train",), "valid": ("valid", "val", "validation", "test"), "test": ("test",)}


def _is_file(item: str) -> bool:
    return item.lower().endswith(".npy")


@register_section("numpy")
class NumpySection(ArraySection):
    """An `.npz` archive, or `.npy` files. The first axis runs over samples; labels are class ids or dense."""

    import_bytes = overheads.NPY_READER_BYTES

    path: Path = prop(None, doc="An `.npz` archive, or the `.npy` file of the model's only input.")
    inputs: tuple[str, ...] = prop(
        (),
        aliases=("input",),
        doc="For each input of the model, an array's name or an `.npy` file. Layers' names decide, else the order.",
    )
    labels: tuple[str, ...] = prop(
        (), aliases=("label", "label_path", "labels_path"), doc="The same for each label."
    )

    def bind(self, signature: Signature, split_name: str) -> None:
        super().bind(signature, split_name)
        if len(self.scale) == len(self.inputs) == len(signature.inputs):  # Each factor goes with its array.
            self.scale = tuple(self.scale[number] for number in self._order("inputs", self.inputs))

    def _layers(self, key: str) -> list[str]:
        return list(self.signature.inputs if key == "inputs" else self.signature.labels)

    def _order(self, key: str, items: Sequence[str]) -> list[int]:
        """For each input or label, its item: the one that has its name, or else the next that has no one's."""
        layers = self._layers(key)
        names = [(Path(item).stem if _is_file(item) else item).lower() for item in items]
        chosen: dict[str, int] = {}
        for rank in range(3):
            owners = Counter(name for layer in layers for name in self.signature.names_of(layer)[rank:][:1])
            for layer in (layer for layer in layers if layer not in chosen):
                for name in self.signature.names_of(layer)[rank:][:1]:
                    if owners[name] == names.count(name) == 1 and names.index(name) not in chosen.values():
                        chosen[layer] = names.index(name)
        rest = (index for index in range(len(items)) if index not in chosen.values())
        return [chosen[layer] if layer in chosen else next(rest) for layer in layers]

    def _in_order(self, key: str, items: Sequence[str]) -> list[str]:
        return [items[number] for number in self._order(key, items)]

    def check(self) -> None:
        super().check()
        for key in _USUAL_NAMES:
            items, layers = getattr(self, key), self._layers(key)
            if items and layers and len(items) != len(layers):
                raise self.error(key, f"expected {len(layers)}, for the model's {key} {', '.join(layers)}")
            if items and not layers:
                warn(self.about(key, "no effect: the model has no loss; set 'loss' in [Model]"))
        if not self.given("path") and not (self.inputs and all(map(_is_file, self.inputs + self.labels))):
            raise self.error(None, "needs the key 'path' (an .npz or .npy file)")

    def get_keys(self) -> dict[str, Any]:
        """With the arrays' names, unless they say that they are the training part."""
        names: dict[str, Any] = {
            key: items
            for key in filter(self.given, _USUAL_NAMES)
            for items in [getattr(self, key)]
            if not any(_is_file(item) or "train" in item.lower() for item in items)
        }
        return super().get_keys() | names

    def reads_file(self, path: Path) -> bool:
        files = (
            self.find_path(key, item) for key in _USUAL_NAMES for item in getattr(self, key) if _is_file(item)
        )
        return super().reads_file(path) or any(same_file(path, file) for file in files)

    def _archive(self, files: ExitStack) -> tuple[Path | None, Archive | None]:
        path = self.locate_path() if self.given("path") else None
        return path, Archive(path, self.get_origin(path), files) if path and is_archive(
            path, self.get_origin(path)
        ) else None

    def read_label_sizes(self, files: ExitStack) -> list[int]:
        return [
            array.size for array in self._arrays("labels", self._archive(files)[1], files, shape_only=True)
        ]

    def open(self, files: ExitStack, labelled: bool) -> Dataset:
        path, archive = self._archive(files)
        if path and not archive:
            inputs = [open_npy(path, self.get_origin(path), files)]
            if self.inputs or len(self.signature.inputs) > 1:
                raise self.get_origin(path).error(
                    f"holds one array without a name; for the inputs {', '.join(self.signature.inputs)} "
                    "use an .npz archive, or list .npy files under 'inputs' and leave out 'path'"
                )
        else:
            inputs = self._arrays("inputs", archive, files)
        return self.create_dataset(inputs, self._arrays("labels", archive, files) if labelled else [], files)

    def _arrays(
        self, key: str, archive: Archive | None, files: ExitStack, shape_only: bool = False
    ) -> list[DiskArray]:
        items = getattr(self, key)
        if not items and archive:
            return [
                archive.array(name, shape_only)
                for name in self._in_order(key, self.find_arrays(key, archive))
            ]
        if not items:
            advice = (
                "name their .npy file with 'labels'"
                if self.split_name
                else "use an .npz archive that has them"
            )
            raise self.get_origin(self.path or self.inputs[0]).error(f"an .npy file has no labels; {advice}")
        arrays = []
        for item in self._in_order(key, items):
            if archive and not _is_file(item):
                if item not in archive.members:
                    found = suggest(item, archive.members)
                    raise self.error(key, f"{archive.origin.name} has no array '{item}'; {found}")
                arrays.append(archive.array(item, shape_only))
            else:
                path = self.locate_path(key, item)
                arrays.append(open_npy(path, self.get_origin(path, key), files, shape_only))
        return arrays

    def _conventions(self, key: str, archive: Archive) -> Iterator[list[list[str]]]:
        """Ways to name the arrays, in order of preference. Those in one list are equally likely."""
        layers, stems = self._layers(key), _USUAL_NAMES[key]
        count = len(layers)
        yield [list(self.adopted.source.get(key, ()))]
        if count == 1:
            for word in _SPLIT_WORDS[self.split_name or "test"]:
                yield [[name] for stem in stems for name in (f"{stem}_{word}", f"{word}_{stem}")]
            yield [[stems[0]]]
            yield [[stem] for stem in stems]
        present = {name.lower() for name in archive.members}
        yield [
            [next(filter(present.__contains__, self.signature.names_of(layer)), layer) for layer in layers]
        ]
        for first in (0, 1):
            yield [[f"{stem}{gap}{first + n}" for n in range(count)] for stem in stems for gap in ("", "_")]
        first = 0 if key == "inputs" else len(self.signature.inputs)
        yield [[f"arr_{first + n}" for n in range(count)]]

    def find_arrays(self, key: str, archive: Archive) -> list[str]:
        count = len(self._layers(key))
        spelling = {name.lower(): name for name in archive.members} | {name: name for name in archive.members}
        for equals in self._conventions(key, archive):
            found = [names for names in equals if len(names) == count and set(names) <= spelling.keys()]
            if len(found) == 1:
                return [spelling[name] for name in found[0]]
            if found:
                break
        if key == "inputs" and len(archive.members) == count == 1:
            return list(archive.members)
        default_names = _USUAL_NAMES[key][0] if count == 1 else ", ".join(self._layers(key))
        advice = f"name them with the key '{key}'" if self.split_name else f"save them as {default_names}"
        raise archive.origin.error(
            f"cannot tell which of its arrays ({', '.join(archive.members):.300}) are the {key}; {advice}",
            key,
        )
