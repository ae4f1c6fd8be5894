"""What every exporter is given, and what it returns."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from nntrainer_cli.compiler.model import CompiledModel
from nntrainer_cli.data import Preprocessing
from nntrainer_cli.formats.pretrained import backbone_sources
from nntrainer_cli.formats.sources import WeightSource
from nntrainer_cli.formats.weights import weight_files
from nntrainer_cli.interchange.files import check_targets
from nntrainer_cli.jobs.persistence.weights import default_weights, trained_weights


@dataclass(frozen=True)
class ExportRequest:
    model: CompiledModel
    output: Path
    weights: Path | None
    force: bool = False
    plugins: Collection[Path] = ()

    def resolve_weights(self) -> Self:
        """Return the request with the model's trained weights, unless it names others."""
        return replace(self, weights=self.weights or default_weights(self.model))

    def reserve_targets(self, targets: Collection[Path], with_subdirectories: bool = False) -> None:
        inputs = [*self.plugins, *(weight_files(self.weights) if self.weights else ())]
        check_targets(targets, self.model, inputs, self.force, with_subdirectories)

    def read_weights(self) -> tuple[dict[str, WeightSource], Preprocessing]:
        """The weights by name, and their preprocessing. The backbones bring those that no file has."""
        start = trained_weights(self.model, self.weights)
        complete = all(
            name in start.sources for name, weight in self.model.graph.weights.items() if weight.saved
        )
        sources = {} if complete else backbone_sources(self.model.graph)
        return sources | dict(start.sources), start.preprocessing or Preprocessing()


@dataclass(frozen=True)
class ExportResult:
    size_bytes: int
    #: What the user needs to know in order to use the file.
    advice: str = ""
    #: More fields for `--json`, and the lines that replace the usual one without it.
    details: Mapping[str, object] = field(default_factory=dict)
    summary: Sequence[str] = ()
