"""Chat templates in Jinja's sandbox, with the settings, filters and globals that Transformers gives them."""

import json
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

_MAX_FACTOR = 1000


def _raise_exception(message: str) -> NoReturn:
    raise ValueError(message)


def _dump_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


class _DictFactory:
    """The global `dict`. The class itself would expose methods such as `dict.clear(message)` to templates."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *arguments: Any, **items: Any) -> dict[Any, Any]:
        return dict(*arguments, **items)


class _PublicNamespace(Namespace):
    """The global `namespace`. Attributes such as `__html__` would be called outside the sandbox."""

    def __init__(self, /, *arguments: Any, **attributes: Any) -> None:
        Namespace.__init__(self)
        for name, value in dict(*arguments, **attributes).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise ValueError(f"the namespace attribute {name!r} may not start with an underscore")
        Namespace.__setitem__(self, name, value)


class _GenerationTag(Extension):
    """Renders the body of `{% generation %}`. Loss masks do not depend on the tag, which most templates lack."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line_number = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line_number)


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's own would let `'a' * 10**12` take all the memory."""

    intercepted_binops = frozenset({"*", "**"})

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """The inherited test for a dozen other types takes half of a typical template's time."""
        if type(obj) in (LoopContext, _PublicNamespace):
            return not attr.startswith("_")
        return super().is_safe_attribute(obj, attr, value)

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if operator == "**" or any(isinstance(each, int) and each > _MAX_FACTOR for each in (left, right)):
            raise ValueError(f"it may use no power, and no factor above {_MAX_FACTOR}")
        return super().call_binop(context, operator, left, right)


def compile_template(source: str) -> Template:
    environment = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, "jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _dump_json
    template_globals = {
        "raise_exception": _raise_exception,
        "strftime_now": lambda format: datetime.now().strftime(format),
        "dict": _DictFactory(),
        "namespace": _PublicNamespace,
    }
    template = environment.from_string(source, template_globals)
    template.globals = dict(template.globals)  # Each rendering copies them, which is slow for a ChainMap.
    return template
