"""Small networks of every kind, for tests that must hold for all of them."""

import torch

from armodels import models
from armodels.conformance.subject import Subject
from armodels.core.domain import Domain

TEXT = Domain(11, start=10)
IMPORTED = Domain(11, first_given=True)
AUDIO = Domain(256, "mu_law")
GREY = Domain(256, "pixels", (7, 13, 1))
COLOUR = Domain(256, "pixels", (4, 5, 3))

SMALL = {"layers": 2, "width": 16, "heads": 4, "context": 8}
GATED = {"layers": 3, "width": 8, "skip_width": 12}
GPT2 = {"positions": "learned", "norm": "layer", "activation": "gelu_tanh", "qk_norm": False, "tie_embeddings": True}

ZOO = {
    "transformer": ("transformer", SMALL, TEXT),
    "grouped_query": ("transformer", {**SMALL, "kv_heads": 2, "context": 7, "head_width": 6}, TEXT),
    "multi_query": ("transformer", {**SMALL, "kv_heads": 1, "activation": "gelu"}, TEXT),
    "gpt2": ("transformer", {**SMALL, **GPT2, "attention_bias": True, "feed_forward_bias": True}, IMPORTED),
    "yarn": ("transformer", {**SMALL, "qk_norm": False, "rope_scaling": {"kind": "yarn", "factor": 2}}, IMPORTED),
    "image_codes": ("transformer", SMALL, Domain(9, grid=(3, 4, 1), labels=3)),
    "audio_codes": ("transformer", {**SMALL, "tie_embeddings": True}, Domain(9, labels=2)),
    "pixelcnn": ("pixelcnn", GATED, GREY),
    "pixelcnn_binary": ("pixelcnn", {**GATED, "dilations": [1]}, Domain(2, "pixels", (6, 11, 1), labels=3)),
    "pixelcnn_colour": ("pixelcnn", {**GATED, "head": "categorical"}, COLOUR),
    "pixelcnn_mixture": ("pixelcnn", {**GATED, "mixtures": 3}, Domain(256, "pixels", (4, 5, 3), labels=2)),
    "pixelcnn_column": ("pixelcnn", GATED, Domain(256, "pixels", (5, 1, 1))),
    "wavenet": ("wavenet", {**GATED, "layers": 7, "cycle": 4}, AUDIO),
    "wavenet_16_bit": ("wavenet", {**GATED, "head": "mixture", "mixtures": 3}, Domain(65536, "linear", labels=2)),
    "vocoder": ("wavenet", {**GATED, "layers": 4}, Domain(256, "mu_law", labels=2, mels=5, hop=6)),
    "ngram": ("ngram", {"order": 4}, TEXT),
    "ngram_counts": ("ngram", {"order": 3, "smoothing": "none"}, TEXT),
    "nnlm": ("nnlm", {"width": 16, "embedding_width": 4, "context": 5}, TEXT),
    "rnn": ("rnn", {"width": 16}, TEXT),
    "lstm": ("lstm", {"width": 16, "layers": 2}, TEXT),
}


def subject(name):
    network, options, domain = ZOO[name]
    kind = models.network_class(network)
    return Subject(kind, kind.Config.parse(options), domain)


def random_network(name, dtype=torch.float32):
    return subject(name).randomised()[0].to(dtype)
