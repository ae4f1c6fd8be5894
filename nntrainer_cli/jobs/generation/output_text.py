"""Turns generated tokens into text incrementally, and ends the text at a stop string."""

from collections.abc import Sequence

from nntrainer_cli.data.tokenizer import Tokenizer

_REPLACEMENT_CHARACTER = "\ufffd"


class Detokenizer:
    """Returns the text of each token as soon as its characters are complete.

    With `is_continued`, a leading space is kept, which SentencePiece strips at the start of a text. Special tokens
    give no text, unless they are part of one of `visible_texts`.
    """

    def __init__(self, tokenizer: Tokenizer, is_continued: bool, visible_texts: Sequence[str] = ()) -> None:
        self._tokenizer, self._visible_texts = tokenizer, visible_texts
        self._text_ids = tokenizer.encode("a", starts=False)
        self._context_ids = self._text_ids if is_continued else []
        self._pending_ids: list[int] = []

    def _decode(self, token_ids: list[int], special: bool = False) -> str:
        context = self._tokenizer.decode(self._context_ids, special)
        return self._tokenizer.decode(self._context_ids + token_ids, special).removeprefix(context)

    def _get_visible_text(self, token_id: int) -> str:
        if not self._visible_texts or self._decode([token_id]):
            return ""
        text = self._tokenizer.decode([token_id], special=True)
        return text if any(text in each for each in self._visible_texts) else ""

    def add_token(self, token_id: int) -> str:
        if special_text := self._get_visible_text(token_id):
            return self.flush() + special_text
        self._pending_ids.append(token_id)
        text = self._decode(self._pending_ids)
        if not text or text.endswith(_REPLACEMENT_CHARACTER):
            return ""
        self._context_ids, self._pending_ids = self._text_ids, []
        return text

    def flush(self) -> str:
        text = self._decode(self._pending_ids)
        self._context_ids, self._pending_ids = self._text_ids, []
        return text


class StopFilter:
    """Passes on the text before the first stop string, and holds back a suffix that may be the start of one."""

    def __init__(self, stop_strings: Sequence[str]) -> None:
        self._stop_strings = stop_strings
        self._held_text = ""
        #: The text from the first stop string on, once one has occurred.
        self.remainder = ""

    def filter(self, text: str) -> str:
        if self.remainder:
            self.remainder += text
            return ""
        text, self._held_text = self._held_text + text, ""
        if starts := [start for stop in self._stop_strings if (start := text.find(stop)) >= 0]:
            self.remainder = text[min(starts) :]
            return text[: min(starts)]
        for start in range(len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stop_strings):
                self._held_text = text[start:]
                return text[:start]
        return text

    def flush(self) -> str:
        text, self._held_text = self._held_text, ""
        return text
