"""The probes must be able to fail."""

from dataclasses import replace

import pytest
import torch
from zoo import subject

from armodels import conformance
from armodels.core.distributions import Categorical
from armodels.models.pixelcnn import PixelCNN
from armodels.models.transformer import Transformer
from armodels.models.wavenet import WaveNet


class MissingShift(Transformer):
    def features(self, tokens, condition):
        return self.read(tokens, condition)


class ColourLeak(PixelCNN):
    def features(self, tokens, condition):
        features = super().features(tokens, condition)
        return features + tokens[:, 1::3, None] / 255  # each pixel's own green


class StaleCache(WaveNet):
    def read_next(self, inputs, cache):
        before = cache.ring.clone()
        features = super().read_next(inputs, cache)
        if cache.position >= 8:
            cache.ring.copy_(before)
        return features


class BlindSpot(PixelCNN):
    def _from_above(self, pixels):
        kept = torch.arange(self.columns)[:, None] < self.columns - 2
        return super()._from_above(pixels * kept)


class Unnormalised(Categorical):
    def log_prob(self, tokens):
        return super().log_prob(tokens) + 1e-3


class WrongTotal(Transformer):
    def __init__(self, config, domain):
        super().__init__(config, domain)
        self.head.family = Unnormalised


@pytest.mark.parametrize(
    ("name", "kind", "probe", "detail"),
    [
        ("transformer", MissingShift, "causality", "position 0 "),
        ("transformer", MissingShift, "memorisation", "departs"),
        ("pixelcnn_colour", ColourLeak, "causality", "(row 0, column 0, red)"),
        ("wavenet", StaleCache, "engines", "at position 9"),
        ("pixelcnn", BlindSpot, "receptive field", "column 11"),
        ("transformer", WrongTotal, "normalisation", "add up to 1.006"),
    ],
)
def test_a_planted_fault_is_caught_where_it_is(name, kind, probe, detail):
    faulty = replace(subject(name), kind=kind)
    result = conformance.run_probe(probe, lambda: conformance.PROBES[probe](faulty))
    assert not result.passed and detail in result.detail, result.detail
