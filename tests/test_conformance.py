import pytest
from zoo import AUDIO, ZOO, subject

from armodels import conformance
from armodels.conformance.subject import Subject
from armodels.models.wavenet import WaveNet, WaveNetConfig


def run(probe, on):
    return conformance.run_probe(probe, lambda: conformance.PROBES[probe](on))


@pytest.mark.parametrize("probe", conformance.PROBES)
@pytest.mark.parametrize("name", ZOO)
def test_every_model_conforms(name, probe):
    result = run(probe, subject(name))
    assert result.passed, result.detail


@pytest.mark.parametrize("probe", ["receptive field", "engines"])
def test_wavenet_conforms_with_dilations_up_to_512(probe):
    result = run(probe, Subject(WaveNet, WaveNetConfig(layers=11, width=4, skip_width=64), AUDIO))
    assert result.passed, result.detail
