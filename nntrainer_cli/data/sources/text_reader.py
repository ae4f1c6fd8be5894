"""Reading a text file in blocks, as UTF-8 with LF line ends, whatever it was saved as."""

import codecs
import io
from typing import IO, cast

from nntrainer_cli.data.disk_arrays import Origin
from nntrainer_cli.data.limits import TEXT_BLOCK_BYTES


class TextReader:
    """`pending` holds the text that was read and not yet consumed. The last line always ends in LF."""

    def __init__(self, file: IO[bytes], encoding: str, origin: Origin) -> None:
        decoder = codecs.getincrementaldecoder("utf-8-sig" if encoding == "utf-8" else encoding)
        self._decoder = io.IncrementalNewlineDecoder(decoder("surrogateescape"), translate=True)
        self._file, self._origin = cast(io.BufferedIOBase, file), origin
        self.pending, self._is_at_end = b"", False
        self.block_bytes = TEXT_BLOCK_BYTES
        self._is_utf8 = self._checks_bom = encoding == "utf-8"

    def read_block(self) -> bool:
        """Add to `pending` what one read gives, which from a pipe is what has arrived. Return False at the end."""
        if self._is_at_end:
            return False
        block = self._file.read1(max(self.block_bytes - len(self.pending), TEXT_BLOCK_BYTES // 4))
        if self._checks_bom and block.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise self._origin.error(
                "is UTF-16 text; save it as UTF-8, or set 'encoding' to utf-16", "encoding"
            )
        self._is_at_end, self._checks_bom = not block, False
        if self._is_utf8 and block.isascii() and b"\r" not in block and self._decoder.getstate() == (b"", 0):
            self.pending += block  # The decoder has no pending bytes, and would change nothing.
        else:
            self._decode_block(block)
        if self._is_at_end and self.pending and not self.pending.endswith(b"\n"):
            self.pending += b"\n"
        return True

    def _decode_block(self, block: bytes) -> None:
        try:
            self.pending += self._decoder.decode(block, self._is_at_end).encode(errors="surrogateescape")
        except UnicodeError as error:
            cause = f"cannot decode the text ({error}); check the key 'encoding'"
            raise self._origin.error(cause, "encoding") from None

    def consume(self, byte_count: int) -> None:
        self.pending = self.pending[byte_count:]

    def exceeds(self, start: int, stop: int, max_characters: int) -> bool:
        """Whether `pending[start:stop]` has more than `max_characters`."""
        return stop - start > max_characters and (
            len(self.pending[start:stop].decode(errors="replace")) > max_characters
        )

    def find_line_end(self, max_characters: int) -> int | None:
        """Return the offset after the first line, reading as needed: 0 at the end, None if the line is too long."""
        while not (stop := self.pending.find(b"\n") + 1):
            if self.exceeds(0, len(self.pending), max_characters):
                return None
            if not self.read_block():
                return 0
        return None if self.exceeds(0, stop, max_characters) else stop

    def skip_line(self) -> None:
        """Consume the first line, however long it is."""
        while not (stop := self.pending.find(b"\n") + 1):
            self.pending = b""
            if not self.read_block():
                return
        self.consume(stop)
