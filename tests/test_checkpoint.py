import shutil

import pytest
import tiny
import torch

import armodels
from armodels import UserError


@pytest.mark.parametrize("model", tiny.OPTIONS)
def test_a_checkpoint_is_plain_and_self_contained(model, trained, data, tmp_path):
    for name in ("best", "last"):
        shutil.copy(trained(model) / f"checkpoints/{name}.ckpt", tmp_path)
        assert torch.load(tmp_path / f"{name}.ckpt", weights_only=True)["format"] == 1
    state = torch.get_rng_state()
    alone, in_place = armodels.load(tmp_path / "best.ckpt"), armodels.load(trained(model))
    assert torch.equal(state, torch.get_rng_state())
    tokens = alone.encode(next((data / tiny.OPTIONS[model][0]).rglob("*.*")))
    if model == "vqvae":
        assert torch.equal(alone.decode(tokens), in_place.decode(tokens))
    else:
        assert torch.equal(alone.log_prob(tokens[None]), in_place.log_prob(tokens[None]))


def test_a_flipped_bit_is_noticed(trained, tmp_path):
    contents = bytearray((trained("transformer") / "checkpoints/best.ckpt").read_bytes())
    weights = armodels.load(trained("transformer")).network.embedding.weight.detach().numpy().tobytes()
    contents[contents.index(weights) + 50] ^= 1
    (tmp_path / "bad.ckpt").write_bytes(contents)
    with pytest.raises(UserError, match="damaged"):
        armodels.load(tmp_path / "bad.ckpt")


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_opening_a_checkpoint_runs_no_code(trained, tmp_path):
    contents = torch.load(trained("transformer") / "checkpoints/best.ckpt")
    torch.save(contents | {"config": Payload(tmp_path / "ran")}, tmp_path / "a.ckpt")
    with pytest.raises(UserError, match="not an armodels checkpoint"):
        armodels.load(tmp_path / "a.ckpt")
    assert not (tmp_path / "ran").exists()


def test_a_newer_format_says_so(trained, tmp_path):
    torch.save(torch.load(trained("transformer") / "checkpoints/best.ckpt") | {"format": 99}, tmp_path / "a.ckpt")
    with pytest.raises(UserError, match="newer armodels"):
        armodels.load(tmp_path / "a.ckpt")
