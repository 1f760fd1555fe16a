"""Codecs turn a user's text, image or waveform into tokens, and back."""

from collections.abc import Mapping
from typing import Any

from armodels.codecs.base import Codec


def restore(state: Mapping[str, Any]) -> Codec:
    """The codec that `Codec.state` described. Only the libraries of that kind of data are imported."""
    fields = {name: value for name, value in state.items() if name != "name"}
    match state["name"]:
        case "text":
            from armodels.codecs.text import TextCodec

            return TextCodec(**fields)
        case "image":
            from armodels.codecs.image import ImageCodec

            return ImageCodec(**fields)
        case "audio":
            from armodels.codecs.audio import AudioCodec

            return AudioCodec(**fields)
        case "vq":
            from armodels.codecs.vq import VQCodec

            return VQCodec.restored(restore(fields["signal"]), fields["config"], fields["weights"])
    raise KeyError(state["name"])
