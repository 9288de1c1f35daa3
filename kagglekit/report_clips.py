"""The cards of a report that show a clip: its spectrogram, an audio player and a caption."""

import io
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from xml.etree.ElementTree import Element

import numpy as np
import soundfile
import soxr
from matplotlib.image import imsave

from ._concurrency import map_in_threads
from .audio_decoding import read_header, read_segments
from .audio_files import AudioError, Clip
from .report_html import create_element, format_data_url
from .spectrogram_images import compute_image_magnitudes, convert_to_brightness

MAX_EXCERPT_SECONDS = 10.0
_MAX_SEARCH_SECONDS = 30.0
_SEARCH_STEP_SECONDS = 0.1
# MP3 plays in every browser, and supports both rates.
_NARROW_SAMPLE_RATE = 16_000
_WIDE_SAMPLE_RATE = 32_000
_MP3_COMPRESSION_LEVEL = 0.7  # about 45 kbit/s
_PLAYBACK_PEAK = 0.9
_MAX_GAIN = 300.0  # More would make near-silence sound like a signal.
_IMAGE_ROW_COUNT = 96
_IMAGE_COLUMN_COUNT = 280
_JPEG_QUALITY = 70
_MAX_PRELOADED_COUNT = 50  # A preloaded player shows its duration, but hundreds would slow the page down.


@dataclass(frozen=True)
class ClipCard:
    """What a card says about one clip. `clip` is None if its location is unknown."""

    clip_id: str
    clip: Clip | None
    title: str
    details: Sequence[str] = ()
    is_error: bool = False


@dataclass
class CardRenderer:
    """Creates cards, and collects the ids whose audio is unavailable so that the page reports them once."""

    max_seconds: float = MAX_EXCERPT_SECONDS
    errors_by_id: dict[str, str] = field(default_factory=dict)

    def create_grid(self, cards: Sequence[ClipCard]) -> Element:
        """Return the cards in a grid."""
        grid = create_element("div", *map_in_threads(self._create_card, cards), class_="cards")
        for player in grid.iter("audio"):
            player.set("preload", "metadata" if len(cards) <= _MAX_PRELOADED_COUNT else "none")
        return grid

    def _create_card(self, card: ClipCard) -> Element:
        try:
            if card.clip is None:
                raise AudioError("its location is not recorded")
            media, note = _create_media(card.clip, self.max_seconds)
        except (ValueError, OSError) as error:  # A missing or damaged zip archive is not an AudioError.
            self.errors_by_id[card.clip_id] = str(error)
            media, note = [], "no audio"
        caption = create_element(
            "figcaption",
            create_element("b", card.title, class_="error" if card.is_error else "label"),
            *(create_element("span", detail) for detail in card.details),
            create_element("small", card.clip_id),
            create_element("small", note),
        )
        return create_element("figure", *media, caption)


def _create_media(clip: Clip, max_seconds: float) -> tuple[list[Element], str]:
    """Return the image and the player of an excerpt of `clip`, and the text that states their axes."""
    header = read_header(clip.file)
    sample_rate = header.sample_rate
    end_seconds = min(clip.end or math.inf, header.duration_seconds, clip.start + _MAX_SEARCH_SECONDS)
    (waveform,) = read_segments([Clip(clip.file, clip.start, end_seconds)], sample_rate)
    if len(waveform) == 0:
        raise AudioError("the segment starts past the end of its file")
    sample_count = round(max_seconds * sample_rate)
    offset = find_loudest_offset(waveform, sample_count, round(_SEARCH_STEP_SECONDS * sample_rate))
    waveform = waveform[offset : offset + sample_count]

    image_url = format_data_url("image/jpeg", _encode_spectrogram(waveform, sample_rate))
    audio_url = format_data_url("audio/mpeg", _encode_audio(waveform, sample_rate))
    media = [
        create_element("img", src=image_url, alt="spectrogram"),
        create_element("audio", src=audio_url, controls=""),
    ]
    start_seconds = clip.start + offset / sample_rate
    end_seconds = start_seconds + len(waveform) / sample_rate
    return media, f"{start_seconds:.1f} to {end_seconds:.1f} s, 0 to {sample_rate / 2000:.3g} kHz"


def find_loudest_offset(waveform: np.ndarray, sample_count: int, step: int) -> int:
    """Return the multiple of `step` at which `sample_count` samples have the most energy.

    Energy is measured on the first difference, so that wind and rumble do not decide.

    >>> find_loudest_offset(np.array([0, 0, 0, 0, 0, 1, -1, 0]), sample_count=4, step=2)
    4
    """
    energies = np.concatenate([[0], np.cumsum(np.diff(waveform, prepend=waveform[0]) ** 2, dtype=float)])
    offsets = np.arange(0, max(len(waveform) - sample_count, 0) + 1, step)
    ends = np.minimum(offsets + sample_count, len(waveform))
    return int(offsets[np.argmax(energies[ends] - energies[offsets])])


def _encode_spectrogram(waveform: np.ndarray, sample_rate: int) -> bytes:
    image = convert_to_brightness(
        compute_image_magnitudes(waveform, sample_rate, _IMAGE_ROW_COUNT, _IMAGE_COLUMN_COUNT)
    )
    content = io.BytesIO()
    options = {"quality": _JPEG_QUALITY}
    imsave(content, image, vmin=0, vmax=1, cmap="magma", format="jpeg", origin="lower", pil_kwargs=options)
    return content.getvalue()


def _encode_audio(waveform: np.ndarray, sample_rate: int) -> bytes:
    output_rate = _NARROW_SAMPLE_RATE if sample_rate <= _NARROW_SAMPLE_RATE else _WIDE_SAMPLE_RATE
    gain = _PLAYBACK_PEAK / max(float(np.abs(waveform).max()), _PLAYBACK_PEAK / _MAX_GAIN)
    samples = soxr.resample(waveform * gain, sample_rate, output_rate).clip(-1, 1)
    content = io.BytesIO()
    soundfile.write(content, samples, output_rate, format="MP3", compression_level=_MP3_COMPRESSION_LEVEL)
    return content.getvalue()
