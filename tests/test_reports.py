import csv
import json
import math
import shutil
from collections import Counter
from html.parser import HTMLParser
from itertools import pairwise

import numpy as np
import pytest
import scipy.stats
import tiny
import torch
import transformers
from huggingface_zoo import save_theirs
from PIL import Image

import armodels
from armodels.core.domain import Domain
from armodels.datasets.corpus import Corpus
from armodels.inference import statistics

NASTY = '<script>alert("x")</script> & </pre><img src=x> {{ 7 * 7 }}'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def scores(folder):
    with (folder / "scores.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_names_and_text_stay_text_and_the_outlier_ranks_first(trained, cli, tmp_path):
    (tmp_path / "docs").mkdir()
    odd = tmp_path / "docs" / '=1+1,"é"\n<b>.txt'
    odd.write_text(NASTY, encoding="utf-8")
    (tmp_path / "docs/plain.txt").write_text(tiny.prose(3), encoding="utf-8")
    assert (
        cli("evaluate", f"checkpoint={trained('transformer')}", f"data.path={tmp_path}/docs", f"out={tmp_path}/r")[0]
        == 0
    )
    page, rows = Page(tmp_path / "r/report.html"), scores(tmp_path / "r")
    assert not page.tags & {"script", "img", "b"} and NASTY in page.text and odd.name in page.text
    assert [row["file"] for row in rows] == [str(odd), str(tmp_path / "docs/plain.txt")]
    model = armodels.load(trained("transformer"))
    assert float(rows[0]["nats_per_token"]) == pytest.approx(-model.log_prob(model.encode(NASTY)[None]).mean().item())


@pytest.mark.parametrize(
    ("model", "tags"),
    [("pixelcnn", {"img"}), ("wavenet", {"img", "audio"}), ("vq_transformer", {"img"}), ("vqvae", {"img"})],
)
def test_a_report_is_self_contained_and_keeps_the_one_before(model, tags, trained, cli, tmp_path):
    for _ in range(2):
        cli("evaluate", f"checkpoint={trained(model)}", f"out={tmp_path}/r")
    page, report = Page(tmp_path / "r/report.html"), json.loads((tmp_path / "r/report.json").read_text())
    assert tags <= page.tags and all(source.startswith("data:") for source in page.sources)
    assert len(scores(tmp_path / "r")) == report["documents"] and len(list(tmp_path.glob("r/*"))) == 6
    assert ("psnr" in scores(tmp_path / "r")[0]) == model.startswith("vq")


def test_skipped_files_are_named_in_the_report(trained, data, tmp_path):
    shutil.copytree(data / "images", tmp_path / "images")
    (tmp_path / "images/broken.png").write_text("no")
    Image.new("CMYK", (50, 20)).save(tmp_path / "images/OTHER SIZE.JPG")
    report = armodels.load(trained("pixelcnn")).evaluate(tmp_path / "images", skip_unreadable=True)
    assert report["documents"] == 31 and "broken.png" in report["left_out"][0]


def test_the_standard_error_of_equal_documents_is_the_usual_one():
    nats = np.random.default_rng(0).gamma(2, size=(30, 7))
    error, units = statistics.standard_error(nats.flatten(), Corpus.of(list(torch.zeros(30, 7))), 0)
    assert (error, units) == (pytest.approx(scipy.stats.sem(nats.mean(1))), "documents")


def test_the_standard_error_of_one_text_allows_for_correlation():
    random = np.random.default_rng(0)
    texts = random.normal(size=(100, 2000)).repeat(10, axis=1)  # runs of ten equal tokens
    errors = [statistics.standard_error(text, Corpus.of([torch.zeros(20_000)]), 0)[0] for text in texts]
    assert np.mean(errors) == pytest.approx(2000**-0.5, rel=0.05)


def test_the_baseline_is_a_sequential_code(monkeypatch):
    monkeypatch.setattr(statistics, "CHUNK", 50)
    rows = [torch.randint(2, (length,)).cumsum(0) % 9 for length in (300, 1, 120)]
    pairs, contexts, expected = Counter(), Counter(), 0
    for row in rows:
        for context, token in pairwise([None, *row.tolist()]):
            expected -= math.log((pairs[context, token] + 1 / 3) / (contexts[context] + 3))
            pairs[context, token] += 1
            contexts[context] += 1
    assert statistics.baseline(Corpus.of(rows), Domain(9)) == ("adaptive bigram", pytest.approx(expected))


def agrees_on_the_same_windows(name, text, tmp_path):
    (tmp_path / "a.txt").write_text(text, encoding="utf-8")
    report = armodels.load(f"hf:{name}").evaluate(tmp_path / "a.txt")
    theirs, tokenizer = (
        kind.from_pretrained(name) for kind in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer)
    )
    ids, (length, overlap) = torch.tensor(tokenizer(text).input_ids), report["windows"].values()
    nats = []
    for start in range(0, len(ids) - 1 - overlap, length - overlap):
        window = ids[start : start + length + 1]
        with torch.no_grad():
            each = torch.nn.functional.cross_entropy(theirs(window[None, :-1]).logits[0], window[1:], reduction="none")
        nats.append(each[overlap if start else 0 :])
    assert len(nats) > 2 and report["tokens"] == len(ids) - 1 == len(torch.cat(nats))
    assert report["nats_per_token"] == pytest.approx(torch.cat(nats).mean().item(), abs=1e-4)


def test_an_imported_model_scores_as_in_transformers(trained, tmp_path):
    armodels.load(trained("transformer")).export(tmp_path / "exported")
    agrees_on_the_same_windows(str(tmp_path / "exported"), tiny.prose(4), tmp_path)


@pytest.mark.parametrize("files", [1, 3])
def test_an_imported_model_is_not_scored_on_an_end_token(files, tmp_path):
    save_theirs(tmp_path / "gpt2", "gpt2")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "gpt2")
    texts = [tiny.prose(2, seed) for seed in range(files)]
    (tmp_path / "texts").mkdir()
    for number, text in enumerate(texts):
        (tmp_path / f"texts/{number}.txt").write_text(text, encoding="utf-8")
    model = armodels.load(f"hf:{tmp_path}/gpt2")
    assert model.codec.ends
    assert model.evaluate(tmp_path / "texts")["tokens"] == sum(len(tokenizer(text).input_ids) - 1 for text in texts)


@pytest.mark.pretrained
def test_gpt2_scores_as_in_transformers(tmp_path):
    agrees_on_the_same_windows("openai-community/gpt2", tiny.prose(230), tmp_path)


def test_naming_the_runs_own_data_set_keeps_its_split(tmp_path):
    model = armodels.fit(
        "ngram", "plays", out=tmp_path, model__order=1, data__val_fraction=0.001, wandb__mode="disabled"
    )
    assert model.evaluate(name="plays")["tokens"] == tiny.summary(tmp_path)["tokens"] < 4000
