"""`init` for a table that names image or audio files."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from nntrainer_cli.data.cells import column_key
from nntrainer_cli.data.disk_arrays import Origin, open_regular
from nntrainer_cli.data.features.file import find_named_files
from nntrainer_cli.data.sections.file_table import FileTableSection
from nntrainer_cli.data.sources.detection import open_content
from nntrainer_cli.data.suffixes import AUDIO_SUFFIXES, IMAGE_SUFFIXES, get_table_suffix
from nntrainer_cli.errors import InputError
from nntrainer_cli.scaffold import images, networks
from nntrainer_cli.scaffold.audio import LOOKED_AT, Hearing, described
from nntrainer_cli.scaffold.columns import Features, written_name
from nntrainer_cli.scaffold.labels import add_heads, choose_heads, get_label_keys, profile_with_labels
from nntrainer_cli.scaffold.networks import Output
from nntrainer_cli.scaffold.pretrained import Backbone
from nntrainer_cli.scaffold.profiling.column_profile import ColumnMetadata
from nntrainer_cli.scaffold.profiling.table_header import open_table_file, read_header
from nntrainer_cli.scaffold.profiling.table_profile import profile_table
from nntrainer_cli.scaffold.request import Request
from nntrainer_cli.scaffold.table_files import find_table_sets
from nntrainer_cli.scaffold.table_job import require_unquoted_header
from nntrainer_cli.scaffold.template import ModelTemplate, Noted, few, listed
from nntrainer_cli.scaffold.training import add_training, create_template
from nntrainer_cli.scaffold.validation import choose_validation

_SUFFIXES = {"pictures": IMAGE_SUFFIXES, "sounds": AUDIO_SUFFIXES}
_PEEK_BYTES, _PEEK_ROWS = 64 << 10, 20


@dataclass
class _Files:
    """A column of them."""

    name: str
    key: str
    folder: str
    #: The first few.
    paths: list[Path]


def _keys(request: Request) -> FileTableSection:
    return FileTableSection(request.train_section(path="-"))


def _file_column(metadata: ColumnMetadata, table: Path, keys: FileTableSection) -> _Files | None:
    """If its cells name files, beside the table or in one of the directories there. `--set` can say that they do."""
    cells = list(islice(metadata.values, LOOKED_AT))
    for key, suffixes in _SUFFIXES.items():
        asked = column_key(metadata.name) in map(column_key, getattr(keys, key))
        if not (cells and (asked or all(cell.lower().endswith(suffixes) for cell in cells))):
            continue
        nearby = sorted(each.name for each in table.parent.iterdir() if each.is_dir())
        for directories in ([keys.folder], [] if keys.given("folder") else nearby):
            found = [
                each for each in directories if find_named_files(table.parent / each, cells[0], suffixes)
            ]
            if len(found) == 1:
                paths = [
                    path
                    for cell in cells
                    for path in find_named_files(table.parent / found[0], cell, suffixes)
                ]
                return _Files(written_name(metadata.name), key, found[0], paths)
        raise InputError(
            f"{table}, column '{metadata.name}': cannot tell where {cells[0][:100]!r} lies; use "
            f"--set train_set.folder=FOLDER, or --set 'train_set.ignore={written_name(metadata.name)}'"
        )
    return None


def _read_start(path: Path, request: Request) -> bytes:
    """Return the start of the table's text or, in a binary format, the cells of its first rows."""
    origin = Origin(str(path))
    with open_regular(path, origin) as file, open_content(file, origin) as (content, _, binary_format):
        if not binary_format:
            return content.read(_PEEK_BYTES)
    with suppress(InputError):
        header = read_header(path, _keys(request))
        with open_table_file(path, header.dialect, header.names) as table:
            return ascii(list(islice(table.read_rows(), _PEEK_ROWS))).encode()
    return b""


def recognises(request: Request) -> bool:
    """By the start of its text, unless `--set` names the columns of files or leaves some out."""
    path, given = find_table_sets(request)["train"], request.overridden("train_set")
    if not (path.is_file() and get_table_suffix(path)):
        return False
    start = _read_start(path, request).replace(b"\0", b"").lower()
    if not (
        given.keys() & _SUFFIXES.keys()
        or any(s.encode() in start for s in (*IMAGE_SUFFIXES, *AUDIO_SUFFIXES))
    ):
        return False
    keys = _keys(request)
    ignored = set(map(column_key, (*keys.ignore, *keys.keep)))
    columns = profile_table([path], keys, (), None).columns
    return any(
        _file_column(metadata, path, keys) for metadata in columns if column_key(metadata.name) not in ignored
    )


def _add_branch(
    template: ModelTemplate, backbone: Backbone | None, files: _Files, prefix: str, divisor: int
) -> tuple[str, str]:
    """The layers that a directory of such files would get, without their head. Returns the first and the last."""
    own, output = ModelTemplate(""), Output(1)
    if files.key == "sounds":
        hearing = Hearing.of(described(files.paths), False)
        hearing.add_layers(own, output, divisor)
        template.add("train_set", **hearing.augmentation())
    elif backbone:
        backbone.add_layers(own)
        template.add("train_set", **backbone.get_pixel_keys("picture_"), **backbone.get_framing_keys())
        template.add("Model", **own.sections.pop("Model"))
    else:
        dims = images.input_for(files.paths)
        template.add("train_set", shift=Noted(min(dims[1:]) // 16 or None, "pixels"))
        networks.add_input(own, dims)
        networks.add_convolutions(own, dims, output, divisor)
    own.sections.pop("output", None)
    template.decided[files.name] = f"{files.key}, through {own.decided['model']}"
    names = [template.add(prefix + name, **keys) for name, keys in own.sections.items()]
    return backbone.model.graph.inputs[0].name if backbone else names[0], names[-1]


def create_templates(request: Request) -> Iterator[ModelTemplate]:
    request.accept("a table of files", "label", "group", "pretrained", tasks=("classify", "regress"))
    sets, keys = find_table_sets(request), _keys(request)
    path = sets["train"]
    found = profile_with_labels(request, [path], keys)
    require_unquoted_header(request, found)
    features, files = Features(found, False, keys.date_order), list[_Files]()
    heads = choose_heads(found.required, features, request.task)
    output, task = heads[0].output, "; ".join(head.describe_task() for head in heads)
    validation = choose_validation(request, found, keys, heads, "valid" not in sets)
    for metadata in found.columns:
        if column_key(metadata.name) in map(column_key, (*keys.ignore, *keys.keep)):
            features.left_out[metadata.name] = "as asked"
        elif metadata not in found.required and column_key(metadata.name) != column_key(request.group or ""):
            if column := _file_column(metadata, path, keys):
                files.append(column)
            elif metadata.name in validation.left_out:
                features.left_out[metadata.name] = validation.left_out[metadata.name]
            else:
                features.add(metadata)
    files.sort(key=lambda column: column.key)
    if len({column.folder for column in files}) != 1:
        raise InputError(f"{path}: expected columns of files whose names all start from one directory")
    if request.pretrained and [column.key for column in files] != ["pictures"]:
        raise InputError("--from applies to a table with one column of images, and no other files")
    backbone = Backbone.of(request)
    own: dict[str, object] = {key: listed(c.name for c in files if c.key == key) for key in _SUFFIXES}
    own |= {
        "folder": files[0].folder if files[0].folder != "." else None,
        **get_label_keys(heads[0]),
        **validation.keys,
    }
    own |= features.keys() if features.names else features.get_cell_keys()
    own["keep"] = Noted(listed([*features.kept, *(c.name for c in files)]), "copied to the predictions")
    title = f"Predicts {few([each.name for each in found.required])} from the files that {path.name} names."
    decided = {"data": f"{found.rows} rows", "task": task} | features.decided() | validation.decided()
    batch_size = 32 if found.rows > 500 else 16
    for divisor, batch_divisor in networks.SIZES:
        template = create_template(request, title, decided, "files", sets, **own)
        template.left_out = features.left_out
        if backbone:
            backbone.add_training(template, found.rows, batch_size, batch_divisor, output.loss)
        else:
            add_training(template, found.rows, batch_size // batch_divisor, output.loss)
        branches = [
            _add_branch(template, backbone, each, f"file{n}_", divisor) for n, each in enumerate(files, 1)
        ]
        if features.names:
            branches.append(("columns", networks.add_columns(template, features.width)))
        if len(branches) > 1:
            template.add("Model", input_layers=listed(first for first, _ in branches))
            template.add("joined", type="concat", input_layers=listed(last for _, last in branches), axis=3)
            template.add("mixed", type="fully_connected", unit=64 // divisor, activation="relu")
        networks.add_output(template, output)
        add_heads(template, heads)
        if backbone:
            backbone.finish(template)
        yield template
