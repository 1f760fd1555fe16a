"""Pictures and sound inside an HTML page, so that the page needs no other file."""

import base64
import html
import io
from typing import TYPE_CHECKING

from torch import Tensor

if TYPE_CHECKING:
    from PIL.Image import Image


def image_tag(picture: "Image", description: str) -> str:
    file = io.BytesIO()
    picture.save(file, "png")
    return f'<img alt="{html.escape(description)}" src="data:image/png;base64,{_encoded(file)}">'


def audio_tag(waveform: Tensor, rate: int) -> str:
    from armodels.files.audio import write_audio

    file = io.BytesIO()
    write_audio(file, [waveform], rate)
    return f'<audio controls src="data:audio/wav;base64,{_encoded(file)}"></audio>'


def _encoded(file: io.BytesIO) -> str:
    return base64.b64encode(file.getvalue()).decode()
