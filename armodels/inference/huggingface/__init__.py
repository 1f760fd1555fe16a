"""Hugging Face folders and Hub models, in and out, without the `transformers` library."""

from armodels.inference.huggingface.exporting import export_model
from armodels.inference.huggingface.importing import import_model, import_tokenizer

__all__ = ["export_model", "import_model", "import_tokenizer"]
