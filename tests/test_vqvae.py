import numpy as np
import pytest
import tiny
import torch
import torchvision
from PIL import Image

import armodels
from armodels.codecs import vq
from armodels.codecs.audio import AudioCodec
from armodels.codecs.image import ImageCodec
from armodels.codecs.vq import VQCodec
from armodels.datasets.cache import encoded
from armodels.datasets.settings import SourceSettings
from armodels.datasets.tree import find
from armodels.models.quantizers import Codebook, FiniteScalar
from armodels.models.vqvae import VQVAEConfig
from armodels.sampling import loop
from armodels.training import perceptual


def learn(codebook, z):
    quantized = codebook(z, torch.ones(len(z), dtype=torch.bool))
    codebook.update()
    return quantized


@pytest.mark.parametrize("factor", [2, 4, 8, 16])
@pytest.mark.parametrize("quantizer", ["ema", "fsq"])
def test_an_image_shrinks_by_the_factor(factor, quantizer):
    codec = VQCodec.untrained(ImageCodec(256, 256, 3), VQVAEConfig(factor=factor, width=8, quantizer=quantizer))
    codes = codec.encode(np.zeros((256, 256, 3), np.uint8))
    assert len(codes) == (256 // factor) ** 2 and codec.decode(codes).shape == (3, 256, 256)


def test_codes_are_nearest_in_fp32_even_under_bf16():
    codebook, z = Codebook(64, 4, 0.9), 10 + 0.01 * torch.randn(500, 4)
    codebook.embedding.copy_(10 + 0.1 * torch.randn(64, 4))
    with torch.autocast("cpu", torch.bfloat16):
        codes = codebook(z).codes
    assert (codes == torch.cdist(z.double(), codebook.embedding.double()).argmin(1)).float().mean() > 0.95


def test_gradients_pass_straight_through():
    z, weights = torch.randn(5, 4, requires_grad=True), torch.randn(5, 4)
    quantized = Codebook(8, 4, 0.9)(z)
    (quantized.vectors * weights).sum().backward()
    assert torch.equal(z.grad, weights) and not torch.allclose(quantized.vectors, z)


def test_the_codebook_starts_on_the_data_and_follows_the_moving_average():
    codebook, z = Codebook(4, 2, 0.9), 50 + torch.randn(400, 2)
    learn(codebook, z)
    assert torch.cdist(codebook.embedding, z).amin(1).max() < 0.1
    usage, before = codebook.usage.clone(), codebook.embedding.clone()
    codes = learn(codebook, z).codes
    for code in range(4):
        expected = (0.9 * usage[code] * before[code] + 0.1 * z[codes == code].sum(0)) / (
            0.9 * usage[code] + 0.1 * (codes == code).sum()
        )
        assert torch.allclose(codebook.embedding[code], expected)


def test_dead_codes_come_back():
    codebook = Codebook(16, 2, 0.8)
    for centre in [0] * 5 + [30] * 40:
        codes = learn(codebook, centre + torch.randn(256, 2)).codes
    assert len(codes.unique()) == 16


def test_fsq_reaches_every_code_and_inverts():
    quantizer = FiniteScalar([3, 4, 2])
    quantized = quantizer(torch.randn(2000, 3))
    assert quantized.codes.unique().tolist() == list(range(24))
    assert torch.equal(
        quantizer(quantizer.vectors(quantized.codes).clamp(-0.999, 0.999).atanh()).codes, quantized.codes
    )


@pytest.mark.parametrize("factor", [2, 16])
def test_audio_in_blocks_or_streamed_is_the_same_as_whole(factor, monkeypatch):
    codec = VQCodec.untrained(AudioCodec(4000, 16), VQVAEConfig(factor=factor, width=8, layers=3, quantizer="fsq"))
    for weight in codec.autoencoder.parameters():
        weight.data *= 2.5
    waveform = torch.rand(1001) - 0.5
    codes = codec.encode(waveform)
    whole, decoder = codec.decode(codes), codec.decoder()
    streamed = torch.cat([*map(decoder.push, codes[:-1].split(7)), decoder.push(codes[-1:], final=True)])
    monkeypatch.setattr(vq, "BATCH_VALUES", 64)
    assert len(codes.unique()) > 3 and torch.equal(codec.encode(waveform), codes)
    assert torch.allclose(streamed, whole, atol=1e-4) and torch.allclose(codec.decode(codes), whole, atol=1e-4)


def test_a_prior_over_audio_codes(data, tmp_path):
    model = tiny.fit("vq_transformer", data, tmp_path, data__path=data / "audio", model__conditional=True)
    assert model.sample(seconds=0.2, label="dark", guidance=2).values[0].shape == (800,)
    assert "bits_per_code" in tiny.summary(tmp_path) and "bits_per_sample" not in tiny.summary(tmp_path)


def test_a_prior_takes_a_trained_tokenizer(trained, data, tmp_path):
    model = tiny.fit("vq_transformer", data, tmp_path, model__tokenizer=trained("vqvae"), data__flip=True)
    image = data / "images/dark/0.png"
    assert torch.equal(model.encode(image), armodels.load(trained("vqvae")).encode(image))
    assert not (tmp_path / "tokenizer").exists()


def test_cached_codes_are_keyed_by_the_weights(trained, data, monkeypatch):
    codec, items = (
        armodels.load(trained("vqvae")).codec,
        find(data / "images", ["image"], SourceSettings()).splits["train"],
    )
    first = encoded(items, codec, "training")[0].tokens
    with monkeypatch.context() as patch:
        patch.setattr(VQCodec, "compress", None)
        assert np.array_equal(encoded(items, codec, "training")[0].tokens, first)
    codec.autoencoder.quantizer.embedding.copy_(codec.autoencoder.quantizer.embedding.roll(1, 0))
    assert np.array_equal(encoded(items, codec, "training")[0].tokens, (first + 1) % 16)


def test_psnr_is_that_of_the_decoded_pixels(trained, data):
    model, files = armodels.load(trained("vqvae")), sorted((data / "images").rglob("*.png"))
    errors = [
        model.decode(model.encode(file)).permute(1, 2, 0).double() - torch.tensor(np.array(Image.open(file)))
        for file in files
    ]
    expected = 10 * np.log10(255**2 / torch.stack(errors).square().mean().item())
    assert model.evaluate(data / "images")["psnr"] == pytest.approx(expected, abs=1e-3)


def test_the_perceptual_loss_changes_training_and_stays_out_of_the_checkpoint(trained, data, tmp_path, monkeypatch):
    monkeypatch.setattr(perceptual, "feature_network", torchvision.models.resnet18)
    sharp = tiny.fit("vqvae", data, tmp_path, model__perceptual=1.0).codec.autoencoder.state_dict()
    plain = armodels.load(trained("vqvae")).codec.autoencoder.state_dict()
    assert sharp.keys() == plain.keys() and not torch.equal(sharp["decoder.0.weight"], plain["decoder.0.weight"])


@pytest.mark.pretrained
def test_the_perceptual_loss_minds_blur_more_than_a_shift_in_brightness():
    image = torch.nn.functional.interpolate(torch.rand(4, 3, 16, 16), scale_factor=4) * 1.6 - 0.8
    blurred = torchvision.transforms.functional.gaussian_blur(image, 7)
    brighter, loss = image + (blurred - image).square().mean().sqrt(), perceptual.PerceptualLoss()
    assert loss(blurred, image).mean() > 2 * loss(brighter, image).mean()


def test_a_prior_defaults_to_its_tokenizers_data(trained, data, tmp_path):
    options = {"model.tokenizer": trained("vqvae"), "wandb.mode": "disabled", **tiny.TRANSFORMER}
    model = armodels.fit("vq_transformer", out=tmp_path, max_steps=1, data__batch_size=2, **options)
    assert model.config["data"]["path"] == str(data / "images")


def test_a_request_is_refused_by_the_size_of_its_decoded_images(trained, monkeypatch):
    model = armodels.load(trained("vq_transformer"))
    held = sum(row.nbytes for row in model.codec.expand([torch.zeros(6, dtype=torch.long)] * 1000))
    monkeypatch.setattr(loop, "free_memory", lambda device: held)
    with pytest.raises(armodels.UserError, match="Lower n"):
        model.sample(n=1000)
