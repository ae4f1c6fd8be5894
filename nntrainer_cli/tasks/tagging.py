"""A tag for each word of a text, and the entities that they make. The output and the label are [tokens, classes]."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from nntrainer_cli.data.columns import Column
from nntrainer_cli.data.tags import TagSet
from nntrainer_cli.errors import InputError
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.tasks.metrics.entities import EntityScores
from nntrainer_cli.tasks.metrics.metric import Metric
from nntrainer_cli.tasks.outputs import OutputColumn, OutputOptions
from nntrainer_cli.tasks.task import Task

if TYPE_CHECKING:
    from nntrainer_cli.data.features.words import TextWindow


class Tagging(Task):
    """A word gets the best class of its first token. An entity's score is the mean probability of its words' tags."""

    reports_values = False
    joins_samples = True

    @cached_property
    def _tag_set(self) -> TagSet:
        names = self.get_class_names() or list(map(str, range(self.head.dims.width)))
        return TagSet(names, bool(self.state.get("plain_tags")))

    def get_class_names(self) -> Sequence[str]:
        names = self.get_stored_classes()
        return names if len(names) == self.head.dims.width else ()

    def create_metrics(self) -> Sequence[Metric]:
        return [EntityScores(self._tag_set)]

    def check_options(self, options: OutputOptions) -> None:
        if options.top:
            raise InputError("--top: a tagger gives entities, and no ranking of classes")

    def get_output_columns(self) -> Sequence[OutputColumn]:
        return [OutputColumn("entities", "records", headers=("text", "type", "start", "end", "score"))]

    def select_final_samples(self, metadata: Sequence[TextWindow]) -> list[int]:
        return [index for index, each in enumerate(metadata) if each.is_last]

    def decode_samples(self, outputs: Array, metadata: Sequence[TextWindow]) -> Mapping[str, Column]:
        if len(metadata) < len(outputs) or not all(metadata):
            raise InputError("a tagger needs texts to find entities in; for token ids, use Model.infer")
        for output, sample in zip(outputs[:, 0], metadata, strict=True):
            words, positions = sample.window.select_words(sample.source.words)
            sample.class_ids[words] = output.argmax(axis=1)[positions]
            sample.scores[words] = output.max(axis=1)[positions]
        return {"entities": [list(self._create_entities(each)) for each in metadata if each.is_last]}

    def _create_entities(self, sample: TextWindow) -> Iterator[dict[str, Any]]:
        text, words = sample.source.text, sample.source.words
        for count, (first, stop, name) in enumerate(self._tag_set.decode_ids(sample.class_ids.tolist())):
            if count == sample.max_entities:
                raise sample.source.origin.error(
                    f"has over {count} entities, the limit under a memory budget; split the text"
                )
            start, end, score = (
                int(words.starts[first]),
                int(words.ends[stop - 1]),
                sample.scores[first:stop].mean(),
            )
            yield {"text": text[start:end], "type": name, "start": start, "end": end, "score": score}

    def format_prediction(self, row: Mapping[str, Any]) -> str | None:
        """Such as `Ada Lovelace (PER 0..12, 0.9981), London (LOC 22..28, 0.9932)`."""
        template = "{text} ({type} {start}..{end}, {score:.4f})"
        return ", ".join(map(template.format_map, row["entities"])) or "no entities"
