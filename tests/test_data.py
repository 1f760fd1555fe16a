import gzip
import json
import os
import shutil
import weakref

import numpy as np
import pytest
import soundfile
import tiny
import torch
import torchaudio
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from zoo import random_network

from armodels import UserError, models
from armodels.codecs.audio import AudioCodec
from armodels.codecs.image import ImageCodec
from armodels.codecs.vocabulary import byte_pairs, characters, own_codec
from armodels.datasets import named
from armodels.datasets.batches import Batches, TextBatches
from armodels.datasets.cache import encoded
from armodels.datasets.corpus import Corpus
from armodels.datasets.items import Item, text_blocks
from armodels.datasets.settings import DataSettings, SourceSettings
from armodels.datasets.splits import find_splits, hold_out
from armodels.datasets.tree import find
from armodels.files.audio import read_audio
from armodels.files.image import read_arrays, read_image
from armodels.files.text import read_documents

TEXTS = ['one, "two"; three', "naïve\nline two"]
CSV = '"one, ""two""; three"{0}1\r\n"naïve\r\nline two"{0}2\r\n'


def text(item):
    return "".join(text_blocks(item))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "contents", "expected"),
    [
        ("a.TXT", "naïve\r\nline two", TEXTS[1:]),
        ("a.txt.gz", "naïve\nline two", TEXTS[1:]),
        ("a.jsonl", "".join(json.dumps({"text": text}, ensure_ascii=False) + "\r\n\r\n" for text in TEXTS), TEXTS),
        ("a.csv", "text,id\r\n" + CSV.format(",") + ",\r\n", TEXTS),
        ("a.csv", '"text";"id"\r\n' + CSV.format(";"), TEXTS),
        ("a.csv", "My corpus,\r\n,\r\n Text ,id\r\n" + CSV.format(","), TEXTS),
        ("a.csv", 'text\r\nDear Sir,\r\n"a; b"\r\n', ["Dear Sir,", "a; b"]),
        ("a.tsv", "text\tid\r\n" + CSV.format("\t"), TEXTS),
    ],
)
def test_text_as_people_save_it(name, contents, expected, encoding, tmp_path, monkeypatch):
    monkeypatch.setattr("armodels.files.text.BLOCK", 7)  # so that blocks end inside characters and line ends
    raw = contents.encode(encoding)
    (tmp_path / name).write_bytes(gzip.compress(raw) if name.endswith(".gz") else raw)
    assert ["".join(blocks) for _, blocks in read_documents(tmp_path / name)] == expected


@pytest.mark.parametrize(
    ("name", "raw", "cause"),
    [
        ("a.txt", "naïve".encode("cp1252"), "data.encoding"),
        ("a.txt", "plain".encode("utf-16-le"), "data.encoding"),
        ("a.jsonl", b'{"text": "a"}\n{"body": "b"}', "line 2, has no text field 'text'. Its fields are: body"),
        ("a.csv", b"id,text\n1,one, two\n", "line 2, has 3 cells"),
        ("a.csv", b"id,type,body\n1,text,Hello\n", "no column 'text'"),
        ("a.json", b'[\n{"text": "a"}]', "not JSON Lines"),
        ("a.csv", b"body\none\n", "data.text_field"),
    ],
)
def test_ambiguous_text_is_refused_with_its_cause(name, raw, cause, tmp_path):
    (tmp_path / name).write_bytes(raw)
    with pytest.raises(UserError, match=cause):
        [list(blocks) for _, blocks in read_documents(tmp_path / name, "utf-8")]


def test_images_as_people_save_them(tmp_path):
    grey = np.arange(24, dtype=np.uint8).reshape(4, 6) * 10
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(grey)).save(tmp_path / "turned.png", exif=exif)
    for name in ("deep.png", "turned.png"):
        assert np.array_equal(read_image(tmp_path / name)[..., 0], grey)
    Image.fromarray(grey).convert("P").save(tmp_path / "palette.png", transparency=10)
    assert np.array_equal(read_image(tmp_path / "palette.png")[..., 1], np.where(grey == 10, 255, grey))


@pytest.mark.parametrize(
    ("rate", "channels", "subtype", "gain"), [(8000, 1, "PCM_16", 1), (44100, 2, "PCM_24", 1), (8000, 3, "FLOAT", 8)]
)
def test_audio_as_people_save_it(rate, channels, subtype, gain, tmp_path):
    soundfile.write(tmp_path / "a.wav", np.tile(tiny.tone(200, rate, rate)[:, None] * gain, channels), rate, subtype)
    expected = tiny.tone(200, 8000, 8000) * min(gain, 2)
    assert np.allclose(read_audio(tmp_path / "a.wav", 8000)[100:-100], expected[100:-100], atol=2e-3)


@pytest.mark.parametrize(("source", "target"), [(44100, 16000), (8000, 22050), (48000, 8000)])
def test_audio_read_in_blocks_is_resampled_as_a_whole(source, target, tmp_path, monkeypatch):
    monkeypatch.setattr("armodels.files.audio.BLOCK", 10_000)
    noise = torch.rand(34_567) - 0.5
    soundfile.write(tmp_path / "a.wav", noise, source, "FLOAT")
    expected = torchaudio.functional.resample(noise, source, target, lowpass_filter_width=16)
    assert torch.allclose(read_audio(tmp_path / "a.wav", target), expected, atol=1e-4)


def test_the_spectrogram_is_the_usual_one():
    waveform = torch.rand(3000) - 0.5
    usual = torchaudio.transforms.MelSpectrogram(
        8000, 256, hop_length=64, n_mels=20, power=1, pad_mode="constant", norm="slaney", mel_scale="slaney"
    )
    assert torch.allclose(AudioCodec(8000, 8, 20, 64).spectrogram(waveform), usual(waveform).log().T, atol=1e-4)


@given(st.text("aé語🙂ü\n<0x80>"))
def test_the_character_table_agrees_with_the_library(sample):
    codec = own_codec(characters(["é語" * 9], 300), packed=False)
    assert codec.encode(sample).tolist() == codec.tokenizer.encode(sample).ids


@pytest.mark.parametrize("kind", ["chars", "bpe"])
def test_a_long_document_is_encoded_in_blocks_as_a_whole(kind, tmp_path, monkeypatch):
    monkeypatch.setattr("armodels.datasets.items.BLOCK", 40_001)
    story = tiny.prose(6000)
    (tmp_path / "a.txt").write_text(story, encoding="utf-8")
    codec = own_codec(characters([story], 300) if kind == "chars" else byte_pairs([story], 300), packed=True)
    corpus, _ = encoded(find(tmp_path, ["text"], SourceSettings()).splits["train"], codec, "scoring")
    assert corpus.tokens.tolist() == codec.tokenizer.encode(story).ids + codec.ends


def test_a_second_start_reads_no_file_and_an_edit_is_noticed(tmp_path, monkeypatch):
    def found():
        return [text(item) for item in find(tmp_path, ["text"], SourceSettings()).splits["train"]]

    (tmp_path / "a.txt").write_text("one")
    dates = (tmp_path / "a.txt").stat()
    assert found() == ["one"]
    with monkeypatch.context() as patch:
        patch.setattr("armodels.files.text.read_documents", None)
        assert found() == ["one"]
    (tmp_path / "a.txt").write_text("two")
    os.utime(tmp_path / "a.txt", ns=(dates.st_atime_ns, dates.st_mtime_ns))
    assert found() == ["two"]


def test_mu_law_follows_its_formula():
    signal = np.linspace(-1, 1, 1001)
    expected = np.sign(signal) * np.log1p(255 * abs(signal)) / np.log(256)
    codec = AudioCodec(8000)
    assert np.abs(codec.encode(signal).numpy() - (expected + 1) * 127.5).max() <= 0.5 + 1e-3
    for each in (codec, AudioCodec(8000, 16)):
        tokens = torch.arange(each.domain.vocab)
        assert torch.equal(each.encode(each.decode(tokens)), tokens)


def test_binarisation():
    image = np.full((40, 50), 64, np.uint8)
    assert not ImageCodec(40, 50, 1, "static").encode(image).any()
    codec = ImageCodec(40, 50, 1, "dynamic")
    assert torch.equal(codec.encode(image), codec.encode(image))
    stored = codec.encode_corpus([image], training=True)[0]
    draws = [codec.augment(stored, torch.Generator().manual_seed(seed)) for seed in (0, 1)]
    assert not torch.equal(*draws)
    for draw in (*draws, codec.encode(image)):
        assert draw.float().mean().item() == pytest.approx(0.25, abs=0.03)


@given(st.lists(st.text("aé語🙂", min_size=20, max_size=30), min_size=1, max_size=30), st.integers(1, 3))
def test_a_split_loses_nothing_and_shares_no_document(texts, copies):
    items = [
        Item(str(number), np.frombuffer(text.encode(), np.uint8), text.encode(), len(text))
        for number, text in enumerate(texts * copies)
    ]
    train, validation = hold_out(items, "text", 0.2)
    parts = {}
    for item in train + validation:
        parts[item.name] = parts.get(item.name, "") + text(item)
    assert validation and parts == {item.name: text(item) for item in items}
    assert not set(map(text, train)) & set(map(text, validation))


def test_one_text_is_split_at_its_last_tenth(tmp_path):
    (tmp_path / "tinyshakespeare.txt").write_text("x" * 1_115_394)
    splits = find_splits(SourceSettings(name="tinyshakespeare", root=tmp_path), ["text"]).splits
    assert [len(splits[name][0].value) for name in ("train", "validation")] == [1_003_854, 111_540]


def test_the_tails_of_long_clips_are_decoded_one_clip_at_a_time(tmp_path, monkeypatch):
    for number in range(4):
        soundfile.write(tmp_path / f"{number}.wav", tiny.tone(10 + number, 200 * 100, 100), 100)
    tails = find_splits(SourceSettings(path=tmp_path), ["audio"]).splits["validation"]
    clips, held = [], []

    def read(path, rate):
        samples = read_audio(path, rate).numpy()
        clips.append(weakref.ref(samples))
        held.append(sum(clip() is not None for clip in clips))
        return torch.from_numpy(samples)

    monkeypatch.setattr("armodels.datasets.cache.read_audio", read)
    assert len(encoded(tails, AudioCodec(100), "scoring")[0]) == 4
    assert max(held) == 1


def test_a_data_set_downloads_once(tmp_path, monkeypatch):
    recordings = tmp_path / "source" / "repository" / "recordings"
    recordings.mkdir(parents=True)
    for take in range(7):
        soundfile.write(recordings / f"3_ann_{take}.wav", tiny.tone(200 + take, 400), 8000)
    archive = shutil.make_archive(str(tmp_path / "fsdd"), "zip", tmp_path / "source")
    for address in (f"file://{archive}", f"file://{tmp_path}/gone"):
        monkeypatch.setattr(named, "FSDD_URL", address)
        splits = named.find_named("fsdd", ["audio"], tmp_path / "root").splits
        assert (len(splits["train"]), len(splits["test"]), splits["test"][0].label) == (2, 5, "ann")
    with pytest.raises(UserError, match="downloading it failed"):
        named.find_named("fsdd", ["audio"], tmp_path / "other")


def test_ready_made_splits_and_clutter(tmp_path):
    files = {"train/b/é 1.TXT": "one", "train/b/2.txt": "two", "Val/b/3.txt": "two", "test/b/4.txt": "four"}
    clutter = ["README.md", ".DS_Store", "train/b/._2.txt", "__MACOSX/train/2.txt"]
    for name, contents in (files | dict.fromkeys(clutter, "junk")).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(contents)
    splits = find_splits(SourceSettings(path=tmp_path), ["text"]).splits
    found = {name: [(item.label, text(item)) for item in items] for name, items in splits.items()}
    assert found == {"train": [("b", "one")], "validation": [("b", "two")], "test": [("b", "four")]}


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["train.txt", "dev.txt", "test.txt"], {"train": [None], "validation": [None], "test": [None]}),
        (["zip/data/train/a/1.txt", "zip/data/test/b/2.txt"], {"train": ["a"], "test": ["b"]}),
        (["bus/1.txt", "train/2.txt"], {"train": ["bus", "train"]}),
        (["a/samples.jsonl", "a/sample_000.txt", "a/mine.txt", "run/config.yaml", "run/metrics.csv"], {"train": ["a"]}),
    ],
)
def test_layouts(names, expected, tmp_path):
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    splits = find(tmp_path, ["text"], SourceSettings()).splits
    assert {name: [item.label for item in items] for name, items in splits.items()} == expected


def test_a_split_survives_new_files_and_other_formats(data, tmp_path):
    def held_out(folder):
        items = find_splits(SourceSettings(path=folder, val_fraction=0.3), ["image"]).splits["validation"]
        return {(item.label, item.value.stem) for item in items}

    shutil.copytree(data / "images", tmp_path / "more", ignore=shutil.ignore_patterns("*.png"))
    for file in (data / "images").rglob("*.png"):
        Image.open(file).save(tmp_path / "more" / file.parent.name / f"{file.stem}.BMP")
    Image.new("RGB", (12, 8)).save(tmp_path / "more/dark/00.png")
    assert len(held_out(tmp_path / "more") - held_out(data / "images")) == 1


@pytest.mark.parametrize(
    ("dtype", "scale"), [("uint8", 1), ("uint8", 255), ("uint16", 255), ("uint16", 65535), ("float32", 1)]
)
def test_arrays_of_any_depth(dtype, scale, tmp_path):
    pattern = np.random.default_rng(0).integers(2, size=(6, 5, 3))
    np.save(tmp_path / "a.npy", (pattern * scale).astype(dtype))
    assert np.array_equal(read_arrays(tmp_path / "a.npy")[0], pattern[None] * 255)


def test_every_unreadable_file_is_listed_before_training(data, tmp_path):
    folder = shutil.copytree(data / "images", tmp_path / "images")
    (folder / "empty.png").write_bytes(b"")
    (folder / "cut.png").write_bytes((folder / "dark/0.png").read_bytes()[:100])
    with pytest.raises(UserError, match=r"(?s)(?=.*empty\.png)(?=.*cut\.png).*skip_unreadable"):
        tiny.fit("pixelcnn", tmp_path, tmp_path / "run")
    tiny.fit("pixelcnn", tmp_path, tmp_path / "run", data__skip_unreadable=True)
    assert tiny.summary(tmp_path / "run")["steps"] == 6


def test_the_cache_follows_the_files_and_the_codec(tmp_path):
    def tokens(samples, rate):
        soundfile.write(tmp_path / "a.wav", tiny.tone(200, samples), 4000)
        return encoded(find(tmp_path, ["audio"], SourceSettings()).splits["train"], AudioCodec(rate), "scoring")[
            0
        ].tokens

    assert [len(tokens(*case)) for case in ((100, 4000), (200, 4000), (200, 8000), (100, 4000))] == [100, 200, 400, 100]


def test_an_epoch_counts_every_sample_of_every_clip_once():
    clips = torch.arange(250).split([3, 100, 47, 100])  # the first is shorter than the receptive field
    batches = Batches(
        Corpus.of(clips), AudioCodec(8000), random_network("wavenet"), DataSettings(batch_size=1, crop=50), 0
    )
    counted = [batch.tokens[batch.counted] for batch in map(batches.at, range(batches.per_epoch))]
    assert torch.equal(torch.cat(counted).sort().values, torch.arange(250))


def test_text_rows_follow_their_true_predecessor_or_open_a_document():
    texts = [f"<{number}>" for number in range(200)]
    codec = own_codec(characters(texts, 300), packed=True)
    network = models.build("transformer", {"layers": 1, "width": 8, "context": 8}, codec.domain)
    corpus = Corpus.of(codec.encode_corpus(texts, training=True))
    batch = TextBatches(corpus, codec, network, DataSettings(batch_size=100), 0).at(3)
    stream = "".join(map(chr, [codec.start, *corpus.tokens]))
    rows = torch.cat([batch.condition.before[:, None], batch.tokens], dim=1).tolist()
    assert all("".join(map(chr, row)) in stream for row in rows) and stream.count(chr(codec.start)) == 201


def test_flips_mirror_whole_pixels():
    codec, image = ImageCodec(2, 3, 3), np.arange(18, dtype=np.uint8).reshape(2, 3, 3)
    batch = Batches(Corpus.of([codec.encode(image)]), codec, None, DataSettings(batch_size=20, flip=True), 0).at(0)
    assert set(map(tuple, batch.tokens.tolist())) == {tuple(image.flatten()), tuple(image[:, ::-1].flatten())}
