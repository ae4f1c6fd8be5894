"""Pascal VOC: an XML file for each image, with boxes in pixels."""

import re
from pathlib import Path
from xml.parsers import expat

from nntrainer_cli.data.disk_arrays import Origin
from nntrainer_cli.data.sources.annotations.annotation import CROWD, DIFFICULT, OBJECT, Annotation, Box
from nntrainer_cli.data.sources.annotations.files import parse_coordinate, peek_text, read_content

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_MAX_DEPTH = 32


def is_annotation_file(path: Path) -> bool:
    return bool(re.search(r"<annotation[\s>/]", peek_text(path)))


def _create_box(fields: dict[str, str]) -> Box:
    """Integers count pixels from 1, both ends included. Decimals, as CVAT writes them, are continuous coordinates."""
    texts = [fields.get(f"bndbox/{name}", "") for name in _CORNERS]
    if not (fields.get("name") and all(texts)):
        raise ValueError(f"an <object> needs a <name>, and a <bndbox> with {', '.join(_CORNERS)}")
    left, top, right, bottom = map(parse_coordinate, texts)
    # Equal ends are a stray click, and keep their area of 0.
    if right > left and bottom > top and all(text.lstrip("-").isdigit() for text in texts):
        left, top = left - 1, top - 1
    flags = (("iscrowd", CROWD), ("difficult", DIFFICULT))
    flag = next((flag for key, flag in flags if fields.get(key, "").lower() in ("1", "true")), OBJECT)
    return Box(fields["name"], left, top, right, bottom, flag)


class _Document:
    """Expat's handlers. Elements are keyed by their path, so that an object's <part> is not taken for the object."""

    def __init__(self) -> None:
        self.fields: dict[str, str] = {}
        self.boxes: list[Box] = []
        self._object_fields: dict[str, str] = {}
        self._tags: list[str] = []
        self._text = ""

    def start_element(self, tag: str, _attributes: object) -> None:
        if not self._tags and tag != "annotation":
            raise ValueError(f"expected Pascal VOC's <annotation>, not <{tag:.40}>")
        if len(self._tags) > _MAX_DEPTH:
            raise ValueError(f"elements may nest at most {_MAX_DEPTH} deep")
        self._tags.append(tag.lower())
        self._text = ""

    def add_text(self, text: str) -> None:
        self._text += text

    def end_element(self, _tag: str) -> None:
        path = "/".join(self._tags[1:])
        if path == "object":
            self.boxes.append(_create_box(self._object_fields))
            self._object_fields = {}
        elif path.startswith("object/"):
            self._object_fields[path.removeprefix("object/")] = self._text.strip()
        elif path in ("filename", "size/width", "size/height"):
            self.fields[path] = self._text.strip()
        self._tags.pop()
        self._text = ""


def _reject_entity(name: str, *_: object) -> None:
    raise ValueError(f"declares the XML entity '{name:.40}', and entities are not expanded")


def read_annotation_file(path: Path, origin: Origin) -> Annotation:
    """The result's `image` is the name in <filename>, which is often wrong."""
    document, parser = _Document(), expat.ParserCreate()
    parser.StartElementHandler, parser.EndElementHandler = document.start_element, document.end_element
    parser.CharacterDataHandler, parser.EntityDeclHandler = document.add_text, _reject_entity
    parser.buffer_text = True
    try:
        parser.Parse(read_content(path, origin).lstrip(), True)
    except expat.ExpatError as error:
        raise origin.error(f"is not XML: {error}") from None
    except (ValueError, LookupError) as error:
        raise origin.within(f"line {parser.CurrentLineNumber}").error(str(error)) from None
    try:
        width, height = (
            parse_coordinate(document.fields.get(f"size/{each}")) for each in ("width", "height")
        )
    except ValueError:
        width = height = 0
    name = document.fields.get("filename", "")
    return Annotation(Path(name), origin.name, document.boxes, declared_size=(width, height))
