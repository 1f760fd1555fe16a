"""The options of the commands that open a model."""

from armodels.core.options import Options


class Opening(Options):
    checkpoint: str
    """A run folder, a checkpoint file, or hf:NAME_OR_FOLDER."""
    network: str | None = None
    """FILE.py:Class, if the model was trained with a network class of your own."""
    device: str = "auto"
