"""Decoding audio a block at a time, from a file or a pipe, and cutting it into windows."""

import io
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import IO

import numpy as np
import soundfile
import soxr

from nntrainer_cli.data.decoders.amplitude import MAX_AMPLITUDE, check_amplitude
from nntrainer_cli.data.decoders.downmix import Downmixer
from nntrainer_cli.data.decoders.wav_stream import BYTE_ORDERS, WavHeader
from nntrainer_cli.data.disk_arrays import Origin, open_regular, size_bytes
from nntrainer_cli.data.limits import MAX_AUDIO_CHANNELS, MAX_RATE_RATIO
from nntrainer_cli.data.sources.directory import FileKind
from nntrainer_cli.data.suffixes import AUDIO_SUFFIXES
from nntrainer_cli.ops.tensor import Array

_BLOCK_VALUES = 8192
#: Where the size of a block cannot change a sample, it is this many times larger.
_PCM_BLOCK_FACTOR = 6
#: In a larger file, a size that looks like a placeholder can be the true one.
_MAX_SPOOLED_BYTES = 0x7F00_0000
#: The start of an MP3 frame is also a usual raw sample, so only its encoder's mark tells.
_OTHER_FORMAT = re.compile(rb"fLaC|OggS|FORM|\.snd|riff|caff|ID3[\2-\4]|\xff.*(Xing|Info|LAME)", re.DOTALL)
#: The loudest part of a clip is found to within this share of the input's length.
_SEARCH_STEPS = 32

AUDIO_FILES = FileKind("clip", "soundfile", lambda path: path.lower().endswith(AUDIO_SUFFIXES))


def _open_decoder(source: int | io.BytesIO, origin: Origin) -> soundfile.SoundFile:
    try:
        return soundfile.SoundFile(source, closefd=False)
    except soundfile.LibsndfileError as error:
        raise origin.error(f"is empty, or not audio that soundfile reads: {error.error_string}") from None


@contextmanager
def _open_spooled(header: WavHeader, stream: IO[bytes], origin: Origin) -> Iterator[soundfile.SoundFile]:
    """Copy the samples of `stream` to a temporary WAV file whose header has their true size, and open that."""
    with tempfile.TemporaryFile() as spool:
        header_bytes = spool.write(header.serialize(0))
        spool.writelines(header.read_blocks(stream))
        data_bytes = spool.tell() - header_bytes
        spool.write(bytes(data_bytes % 2))  # RIFF pads a chunk to an even size
        spool.flush()
        os.pwrite(spool.fileno(), header.serialize(data_bytes), 0)
        os.lseek(spool.fileno(), 0, os.SEEK_SET)
        with _open_decoder(spool.fileno(), origin) as audio:
            yield audio


@contextmanager
def _open_file(path: Path, origin: Origin) -> Iterator[soundfile.SoundFile]:
    """libsndfile takes a size of 0 literally, which a recorder leaves in a WAV header that it never updates."""
    with open_regular(path, origin) as file, ExitStack() as stack:
        header = None
        if (magic := file.read(4)) in BYTE_ORDERS:
            with suppress(ValueError):  # libsndfile tolerates some invalid headers, and reports the others
                header = WavHeader.read(file, magic)
        if header and header.data_bytes is None and size_bytes(file) < _MAX_SPOOLED_BYTES:
            yield stack.enter_context(_open_spooled(header, file, origin))
        else:
            os.lseek(file.fileno(), 0, os.SEEK_SET)
            yield stack.enter_context(_open_decoder(file.fileno(), origin))


def _decode_blocks(audio: soundfile.SoundFile, frame_count: int, origin: Origin) -> Iterator[Array]:
    try:
        while len(block := audio.read(frame_count, "float32", always_2d=True)):
            yield block
    except soundfile.LibsndfileError as error:
        raise origin.error(f"the audio is corrupt: {error.error_string}") from None


def describe(path: Path, origin: Origin) -> tuple[int, float]:
    """The sample rate, and the length in seconds."""
    with _open_file(path, origin) as audio:
        return audio.samplerate, audio.frames / audio.samplerate


@dataclass(frozen=True)
class AudioDecoder:
    """Gives blocks [channels, count] of float32, with full scale at 1, at its own sample rate."""

    channels: int
    sample_rate: int
    max_amplitude: float = MAX_AMPLITUDE

    @contextmanager
    def open_file(self, path: Path, origin: Origin) -> Iterator[tuple[float, Iterator[Array]]]:
        """Yield the length in seconds that the file's header states, and its blocks."""
        with _open_file(path, origin) as audio:
            yield audio.frames / audio.samplerate, self._decode_all(audio, [], origin)

    def file(self, path: Path, origin: Origin) -> Iterator[Array]:
        with self.open_file(path, origin) as (_, blocks):
            yield from blocks

    def pipe(self, stream: IO[bytes], raw_rate: int | None, origin: Origin) -> Iterator[Array]:
        """A WAV stream, or else raw mono samples of 16 bits, little-endian. It never waits to fill a block."""
        start = stream.read(4)
        start += stream.read(44) if start.startswith(b"\xff") else b""
        if _OTHER_FORMAT.match(start):
            raise origin.error("a pipe takes WAV or raw samples; give this format as a file")
        if start in BYTE_ORDERS:
            try:
                header, start = WavHeader.read(stream, start), b""
            except ValueError as error:
                raise origin.error(f"cannot read its WAV header: {error}") from None
        else:
            header = WavHeader.for_raw_samples(min(raw_rate or self.sample_rate, 2**31 - 1))
        with ExitStack() as stack:
            parts: Iterator[soundfile.SoundFile]
            if header.is_stateless:  # What has arrived is decoded as a WAV file of its own.
                parts = (
                    _open_decoder(io.BytesIO(header.serialize(len(data)) + data), origin)
                    for data in header.read_blocks(stream, start)
                )
            else:
                parts = iter([stack.enter_context(_open_spooled(header, stream, origin))])
            if (first := next(parts, None)) is None:
                raise origin.error("holds no audio: its length is 0")
            if raw_rate not in (None, first.samplerate):
                raise origin.error(
                    f"its WAV header says {first.samplerate} Hz, not {raw_rate}; leave out --rate"
                )
            yield from self._decode_all(first, parts, origin)

    def _decode_all(
        self, first: soundfile.SoundFile, others: Iterable[soundfile.SoundFile], origin: Origin
    ) -> Iterator[Array]:
        """Decode consecutive parts of one recording, which all have the format of `first`."""
        frame_count = self._block_frames(first.samplerate, first.channels, origin)
        # The downmix adapts after each block, and a lossy decoder is sensitive to the seek that follows each read.
        if first.channels == self.channels and first.subtype.startswith(("PCM", "FLOAT")):
            frame_count *= _PCM_BLOCK_FACTOR
        blocks = (
            block for part in chain([first], others) for block in _decode_blocks(part, frame_count, origin)
        )
        return self._converted(blocks, first.samplerate, origin)

    def _block_frames(self, rate: int, channels: int, origin: Origin) -> int:
        """So many that neither the block nor what it is resampled to is large."""
        if not self.sample_rate / MAX_RATE_RATIO <= rate <= self.sample_rate * MAX_RATE_RATIO:
            raise origin.error(
                f"has {rate} Hz, over {MAX_RATE_RATIO} times more or less than the model's {self.sample_rate}"
            )
        if channels > MAX_AUDIO_CHANNELS:
            raise origin.error(f"has {channels} channels; the limit is {MAX_AUDIO_CHANNELS}")
        if self.channels not in (1, channels):
            raise origin.error(f"has {channels} channel(s), but the model's input has {self.channels}")
        return _BLOCK_VALUES * min(rate, self.sample_rate) // (self.sample_rate * channels) or 1

    def _converted(self, blocks: Iterable[Array], rate: int, origin: Origin) -> Iterator[Array]:
        resampler = rate != self.sample_rate and soxr.ResampleStream(rate, self.sample_rate, self.channels)
        heard, downmixer = False, None
        for block in blocks:
            check_amplitude(block, self.max_amplitude, origin)
            if block.shape[1] > self.channels:
                downmixer = downmixer or Downmixer(block.shape[1])
                block = downmixer.mix_block(block)
            heard = True
            yield (resampler.resample_chunk(block) if resampler else block).T
        if not heard:
            raise origin.error("holds no audio: its length is 0")
        if resampler:
            yield resampler.resample_chunk(np.zeros((0, self.channels), np.float32), last=True).T


class Windows:
    """Cuts a recording into windows [channels, length] that start `hop` samples apart.

    One that is shorter than a window lies in its middle, with silence around it. If the last window leaves more
    than a tenth of a hop, one more ends with the recording.
    """

    def __init__(self, length: int, hop: int) -> None:
        self.length, self.hop, self.samples = length, hop, 0
        self._held: Array | None = None  # the latest samples: a block, and a window's length before it
        self._due = length  # where the next window ends

    def add(self, block: Array) -> Iterator[tuple[int, Array]]:
        """The windows that the block completes, each with the sample that it starts at."""
        self._held = block if self._held is None else np.hstack([self._held[:, -self.length :], block])
        self.samples += block.shape[1]
        while self._due <= self.samples:
            end = self._held.shape[1] - (self.samples - self._due)
            yield self._due - self.length, self._held[:, end - self.length : end]
            self._due += self.hop

    def finish(self) -> Iterator[tuple[int, Array]]:
        assert self._held is not None
        if (missing := self.length - self.samples) > 0:
            yield 0, np.pad(self._held, ((0, 0), (missing // 2, missing - missing // 2)))
        elif 10 * (self.samples - self._due + self.hop) > self.hop:
            yield self.samples - self.length, self._held[:, -self.length :]

    def of(self, blocks: Iterable[Array]) -> Iterator[tuple[int, Array]]:
        for block in blocks:
            yield from self.add(block)
        yield from self.finish()


@lru_cache(maxsize=1)
def _create_taper(length: int) -> Array:
    return np.hanning(length).astype(np.float32)


def loudest(blocks: Iterable[Array], length: int) -> tuple[int, Array, int]:
    """Where the loudest window starts, that window, and the recording's length.

    The middle of a window counts most, so that a word between silences comes to lie there.
    """
    windows, taper = Windows(length, max(1, length // _SEARCH_STEPS)), _create_taper(length)
    start, window = max(windows.of(blocks), key=lambda each: float((np.square(each[1]) * taper).sum()))
    return start, window, windows.samples
