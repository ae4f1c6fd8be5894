"""`type = sentences`: texts for a `text_input`, from a table's columns, a file's lines or a caller's strings."""

import copy
from collections.abc import Collection
from typing import Any

from nntrainer_cli.config.values import Dims
from nntrainer_cli.data.batcher import InferenceBatch
from nntrainer_cli.data.dataset import SentenceSettings, Texts
from nntrainer_cli.data.features import create_feature
from nntrainer_cli.data.features.feature import Feature
from nntrainer_cli.data.keys.table_inputs import TextColumnKeys
from nntrainer_cli.data.limits import MAX_TEXT_ROW_CHARACTERS
from nntrainer_cli.data.pipelines.table import TablePipeline
from nntrainer_cli.data.preprocessing import Preprocessing
from nntrainer_cli.data.sections.file_table import FileTableSection
from nntrainer_cli.data.sections.registry import register_section
from nntrainer_cli.data.sources.lines import create_text_record
from nntrainer_cli.data.sources.table import TableSource
from nntrainer_cli.data.suffixes import get_table_suffix
from nntrainer_cli.data.tokenizer import Tokenizer
from nntrainer_cli.errors import InputError


@register_section("sentences")
class SentenceSection(TextColumnKeys, FileTableSection):
    """A table as for `files`, with [a text in each row](../guides/texts.md) for the model's `text_input`."""

    max_row_characters = MAX_TEXT_ROW_CHARACTERS

    @property
    def _settings(self) -> SentenceSettings:
        if not self.signature.sentences:
            raise self.error("type", "needs a model with a text_input layer, and 'tokenizer' in [Model]")
        return self.signature.sentences

    def check(self) -> None:
        if not self.text:
            raise self.error("text", "expected the name of a column")
        if len(self.text) > 1 and not self.given("pair") and self._is_imported_classifier():
            self.pair = True
        if self._reads_pairs and len(self.text) not in (2, self._settings.separate_text_count or 2):
            raise self.error(
                "text",
                f"the model reads a text pair, so it needs two text columns, not: {', '.join(self.text)}",
            )
        if self._settings.labels_text_ids:
            if self.given("label") or len(self.signature.labels) > 1:
                raise self.error(
                    "label", "in_batch_negatives learns from matching pairs alone, without labels"
                )
            self.label = ()
        super().check()

    @property
    def first_label(self) -> list[Dims]:
        return [] if self._settings.labels_text_ids else super().first_label

    def get_dense_labels(self) -> Collection[str]:
        return self.signature.labels if self._settings.labels_text_ids else super().get_dense_labels()

    def create_pipeline(self, source: TableSource, labelled: bool) -> TablePipeline:
        pipeline = super().create_pipeline(source, labelled)
        if labelled and self._settings.labels_text_ids:
            pipeline.labels = [create_feature("text_ids", self.text)]
        return pipeline

    @property
    def _reads_pairs(self) -> bool:
        return self.pair or bool(self._settings.separate_text_count)

    def _is_imported_classifier(self) -> bool:
        """Whether the model is an imported classifier, for which Transformers encodes two texts as a pair.

        Training adapts a classifier to joined columns. A reranker, which has one output, is never trained so.
        """
        config = Tokenizer(self._settings.tokenizer, 0).optional("config.json")
        is_classifier = "ForSequenceClassification" in str(config.get("architectures"))
        if self.adopted.get_head().get("label") or not is_classifier:
            return False
        return not self.is_training or config.get("num_labels") == 1 or len(config.get("id2label") or ()) == 1

    def create_text_inputs(self) -> dict[str, Feature]:
        name = self._settings.input
        length = self.signature.inputs[name].width
        kind = (
            "separate_texts" if self._settings.separate_text_count else "text_pair" if self.pair else "text"
        )
        return {name: create_feature(kind, self.text, self._settings, length, self.adopted)}

    def get_column_hint(self) -> str:
        option = "the key 'text'" if self.split_name else "--text-column"
        return super().get_column_hint() or f"; {option} names the column of texts"

    def adopt(self, preprocessing: Preprocessing) -> None:
        """The weights of an encoder alone, as a backbone's, say nothing about the table's other columns."""
        text, table = preprocessing.get_input("text"), preprocessing.get_input("table")
        is_encoder = text.get("tokenizer") and not (text.get("text") or table.get("features"))
        super().adopt(preprocessing.drop_parts(["statistics"]) if is_encoder else preprocessing)

    def get_keys(self) -> dict[str, Any]:
        checksum = (
            self.adopted.get_input("text").get("tokenizer") or Tokenizer(self._settings.tokenizer, 0).checksum
        )
        return super().get_keys() | {"tokenizer": checksum}

    def get_format(self, batch: InferenceBatch) -> str:
        """Any file but a table has a text on each line. So has standard input, unless the columns are named."""
        is_table = get_table_suffix(self.path) or (str(self.path) == "-" and batch.piped_table)
        if not is_table:
            self._accept_single_texts(str(self.path))
        return "" if is_table else "lines"

    def _accept_single_texts(self, name: str) -> None:
        """Prepare for the single texts of the input `name`. Raises InputError if the model needs pairs."""
        if self._settings.separate_text_count == 1:
            self.text = self.text[:1]
        elif self._reads_pairs:
            raise InputError(
                f"{name}: the model reads text pairs; pass a table with the columns {', '.join(self.text)}, or "
                "--pair TEXT TEXT (in Python, a list of 2-tuples)"
            )

    def feed_texts(self, texts: Texts, batch: InferenceBatch) -> None:
        """For a model that needs pairs, exactly two single texts are one pair."""
        singles = [each for each in texts if isinstance(each, str)]
        if len(singles) == 2 and self._reads_pairs and self._settings.separate_text_count != 1:
            texts, singles = [(singles[0], singles[1])], []
        section = copy.copy(self)
        if singles:
            section._accept_single_texts("the texts")
            records = (create_text_record(section.text, text) for text in singles)
            section.feed_records(records, "the texts", batch, singles)
            return
        if len(self.text) != 2:
            if not self._is_imported_classifier():
                raise InputError("the model reads single texts, and not text pairs")
            section.text, section.pair = ("first", "second"), True
        records = (dict(zip(section.text, pair, strict=True)) for pair in texts)
        section.feed_records(records, "the pairs", batch, list(map(" | ".join, texts)))
