import json

import numpy as np
import pytest
import soundfile
import tiny
import torch
from zoo import random_network

import armodels
from armodels import Model, UserError
from armodels.cli import sampling
from armodels.codecs.audio import AudioCodec
from armodels.codecs.image import ImageCodec
from armodels.conformance.subject import random_condition
from armodels.core.condition import Condition
from armodels.datasets.corpus import Corpus
from armodels.datasets.pieces import cut_corpus
from armodels.inference import scoring
from armodels.sampling.choice import engines_for

LEARNING = {"model__conditional": True, "trainer__max_steps": 80, "data__batch_size": 8, "optim__lr": 0.02}


@pytest.mark.parametrize("name", ["pixelcnn", "vq_transformer"])
def test_images_follow_their_label(name, data, tmp_path):
    model = tiny.fit(name, data, tmp_path, **LEARNING)
    samples = model.sample(n=6, seed=0, guidance=1.5, temperature=0.7)
    assert samples.labels == ["dark", "light"] * 3
    assert [image.float().mean().item() > 128 for image in samples.values] == [False, True] * 3
    assert all(image.float().mean() > 128 for image in model.sample(n=3, label="light", seed=0, temperature=0.7).values)
    tokens = model.encode(data / "images/dark/0.png")[None]
    right, unconditional, wrong = (model.log_prob(tokens, label).sum() for label in ("dark", None, "light"))
    assert right > unconditional > wrong
    assert tiny.summary(tmp_path)["conditioned_on"] == ["label"]
    with pytest.raises(UserError, match="knows: dark, light"):
        model.sample(label="cat")


def test_sub_folders_alone_do_not_condition(trained):
    assert tiny.summary(trained("pixelcnn"))["conditional"] is False
    with pytest.raises(UserError, match=r"model\.conditional=true"):
        armodels.load(trained("pixelcnn")).sample(label="dark")


def test_labels_from_an_array(tmp_path):
    images = np.random.default_rng(0).integers(256, size=(20, 5, 3), dtype=np.uint8)
    np.savez(tmp_path / "a.npz", images=images, labels=[2, 10] * 10)
    model = tiny.fit("pixelcnn", tmp_path, tmp_path / "run", data__path=tmp_path / "a.npz", model__conditional=True)
    assert model.labels == ["2", "10"] and model.sample(label=10).values[0].shape == (1, 5, 3)


@pytest.mark.parametrize("name", ["pixelcnn_binary", "image_codes"])
def test_guidance_follows_its_formula_on_every_engine(name):
    network = random_network(name)
    model = Model(network, ImageCodec(*network.domain.grid, "static"), ["a", "b", "c"], 32)
    for engine in engines_for(network):
        tokens = model.sample(label="b", guidance=3, temperature=0, engine=engine.name).tokens
        with_label, without = network(tokens, Condition(torch.tensor([1]))).log_probs(), network(tokens).log_probs()
        assert torch.equal(tokens, (without + 3 * (with_label - without)).argmax(-1))
        assert not torch.equal(tokens, with_label.argmax(-1))


@pytest.mark.parametrize(("name", "kept"), [("pixelcnn", 2 * 12 * 3), ("vq_transformer", 0)])
def test_completion_keeps_the_top_rows(name, kept, trained, data):
    model, photo = armodels.load(trained(name)), data / "images/light/0.png"
    for keep, count in ((0.25, kept), (None, model.codec.domain.length // 2)):
        samples = model.sample(prompt=photo, keep=keep, n=2, seed=0)
        assert samples.prompt_lengths.tolist() == [count] * 2 and samples.values[0].shape == (3, 8, 12)
        assert (samples.tokens[:, :count] == model.encode(photo)[:count]).all()


def test_speakers_and_continuation(data, tmp_path):
    model = tiny.fit("wavenet", data, tmp_path, model__conditional=True, data__bits=16)
    clip = data / "audio/dark/0.wav"
    samples = model.sample(prompt=clip, seconds=0.05, label=["light", "dark"], n=2, seed=0)
    assert samples.labels == ["light", "dark"] and samples.values[0].shape == (300 + 200,)
    assert np.array_equal(samples.values[1][:300], soundfile.read(clip)[0])


def test_silent_and_tiny_clips_are_used(tmp_path):
    (tmp_path / "audio").mkdir()
    for name, samples in (("silent", np.zeros(500)), ("tiny", tiny.tone(300, 5)), ("tone", tiny.tone(300, 500))):
        soundfile.write(tmp_path / "audio" / f"{name}.wav", samples, 4000)
    tiny.fit("wavenet", tmp_path, tmp_path / "run", data__mels=8, data__hop=16)
    assert tiny.summary(tmp_path / "run")["tokens"] == 50 + 1 + 50


@pytest.mark.parametrize("name", ["wavenet", "vocoder", "nnlm", "ngram"])
@pytest.mark.parametrize("span", [1, 47, 64])
def test_a_score_does_not_depend_on_the_cut(name, span):
    network, tokens = random_network(name, torch.float64), torch.randint(10, (2, 200))
    condition = random_condition(network.domain, 2, 200)
    corpus = Corpus.of(list(tokens), condition)
    pieces = cut_corpus(corpus, network.windows(span))
    found = scoring.total_nats(network, corpus, scoring.batches(pieces, network.device, 3))
    assert len(pieces) > 4 and found == pytest.approx(
        -network(tokens, condition).log_prob(tokens).sum().item(), rel=1e-12
    )


def test_frames_and_samples_line_up_on_a_click():
    network, hop, click = random_network("vocoder", torch.float64), 6, 60
    codec, waveform = AudioCodec(4000, 8, 5, hop), torch.zeros(120)
    quiet = codec.spectrogram(waveform)
    waveform[click] = 1
    loud = codec.spectrogram(waveform)
    assert loud.exp().sum(1).argmax() == click // hop
    # The frame at the click alone: its pull on the gates must peak at the click, and fade evenly on both sides.
    frames = torch.where(torch.arange(len(loud))[:, None] == click // hop, loud, quiet)
    seen = []
    network.stack.register_forward_pre_hook(lambda _, inputs: seen.append(next(inputs[1])[0]) or (inputs[0],))
    for spectrogram in (quiet, frames):
        network(torch.zeros(1, 120, dtype=torch.long), Condition(frames=spectrogram[None]))
    pull = (seen[1] - seen[0]).norm(dim=1)
    assert torch.allclose(pull / pull.max(), (1 - (torch.arange(120.0).double() - click).abs() / hop).clamp(min=0))


def test_a_vocoder_reads_a_clip_or_a_spectrogram(data, tmp_path, cli):
    model = tiny.fit("wavenet", data, tmp_path / "run", data__mels=8, data__hop=16)
    clip = data / "audio/dark/1.wav"
    np.save(tmp_path / "mel.npy", model.codec.frames(clip)[0].T)
    cli("sample", f"checkpoint={tmp_path}/run", f"mel={tmp_path}/mel.npy", "seed=1", f"out={tmp_path}/out")
    from_clip = model.sample(mel=clip, seed=1).values[0]
    assert len(from_clip) == 340
    assert np.allclose(soundfile.read(tmp_path / "out/sample_000.wav")[0][:340], from_clip, atol=1e-4)
    assert tiny.summary(tmp_path / "run")["conditioned_on"] == ["spectrogram"]
    with pytest.raises(UserError, match="Pass mel="):
        model.sample()


def test_long_audio_streams_to_disk_unchanged(trained, cli, tmp_path, monkeypatch):
    trained("wavenet")
    monkeypatch.setattr(sampling, "HELD_TOKENS", 100)
    monkeypatch.setattr(Model, "collect", None)  # which is what would hold the whole clip
    cli("sample", f"checkpoint={trained('wavenet')}", "seconds=0.5", "n=2", "seed=5", f"out={tmp_path}/out")
    monkeypatch.undo()
    expected = armodels.load(trained("wavenet")).sample(seconds=0.5, n=2, seed=5)
    assert np.allclose(soundfile.read(tmp_path / "out/sample_001.wav")[0], expected.values[1], atol=1e-4)
    assert json.loads((tmp_path / "out/samples.jsonl").read_text().splitlines()[1])["tokens"] == 2000


def test_guidance_needs_label_dropout(data, tmp_path):
    model = tiny.fit("pixelcnn", data, tmp_path, model__conditional=True, model__label_dropout=0)
    with pytest.raises(UserError, match="label_dropout was 0"):
        model.sample(guidance=2)
