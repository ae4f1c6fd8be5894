"""Tables from a section's `type` to the class that reads it, shared by built-ins and plug-ins."""

from collections.abc import Callable, Mapping
from functools import cache

from nntrainer_cli.config.properties import Configurable
from nntrainer_cli.config.section import Section
from nntrainer_cli.errors import InputError, suggest
from nntrainer_cli.system.lazy import import_until

ENTRY_POINT_GROUP = "nntrainer.plugins"


@cache
def _load_entry_points() -> None:
    """Import installed plug-ins. It costs time and memory, so it waits until a type is unknown."""
    from importlib.metadata import entry_points

    for entry_point in entry_points(group=ENTRY_POINT_GROUP):
        try:
            entry_point.load()
        except Exception as error:
            raise InputError(
                f"the installed plug-in '{entry_point.name}' failed to load: {error!r}"
            ) from error


class Registry[T: Configurable]:
    def __init__(self, what: str) -> None:
        self.what = what
        self._package: str | None = None
        self._module_by_type: Mapping[str, str] = {}
        self._classes: dict[str, type[T]] = {}

    def set_package(self, package: str, module_by_type: Mapping[str, str]) -> None:
        """Find built-in types in the modules of `package`. A type in `module_by_type` imports only its own module."""
        self._package, self._module_by_type = package, module_by_type

    def import_built_ins(self, until: str = "") -> None:
        if self._package:
            first_modules = [self._module_by_type[until]] if until in self._module_by_type else []
            import_until(lambda: until in self._classes, self._package, first_modules)

    @property
    def classes(self) -> dict[str, type[T]]:
        self.import_built_ins()
        return self._classes

    def register[C: type](self, *names: str) -> Callable[[C], C]:
        """A class decorator. The first name is the usual one, the others are accepted too."""

        def add(cls: C) -> C:
            for name in map(str.lower, names):
                if name in self._classes:
                    raise InputError(
                        f"the {self.what} type '{name}' is registered twice; choose another name"
                    )
                self._classes[name] = cls
            return cls

        return add

    def find(self, name: str) -> type[T] | None:
        self.import_built_ins(until=name.lower())
        if name.lower() not in self._classes:
            _load_entry_points()
        return self._classes.get(name.lower())

    def create(self, section: Section, default: str = "") -> T:
        name = section.text("type", default)
        if not name:
            raise section.error("type", f"needs a 'type' {suggest('', self.classes)}")
        cls = self.find(name)
        if cls is None:
            raise section.error("type", f"unknown {self.what} type; {suggest(name.lower(), self.classes)}")
        return cls(section)
