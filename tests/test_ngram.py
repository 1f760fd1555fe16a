import math

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from nltk.lm import MLE, KneserNeyInterpolated
from nltk.util import everygrams

from armodels import models
from armodels.core.domain import Domain


def counted(rows, vocab, **options):
    network = models.build("ngram", options, Domain(vocab)).double()
    network.count(map(torch.tensor, rows))
    return network


def test_the_textbook_answer():
    words = ["the", "cat", "sat", "on", "mat", "ate"]
    corpus = [words.index(word) for word in "the cat sat on the mat the cat ate".split()]  # noqa: SIM905
    scores = counted([corpus], 6, order=2, smoothing="none").log_prob(torch.tensor([[0, 1, 2]]))[0]
    assert scores[1].exp().item() == pytest.approx(2 / 3)
    assert scores.sum().exp().item() == pytest.approx(1 / 9)
    assert (-scores.mean()).exp().item() == pytest.approx(2.08, abs=0.005)


@given(st.integers(2, 4), st.integers(0, 1000), st.sampled_from(["none", "kneser_ney"]))
def test_probabilities_match_nltk(order, seed, smoothing):
    random = torch.Generator().manual_seed(seed)
    rows, probe = torch.randint(5, (3, 60), generator=random).tolist(), torch.randint(5, (1, 25), generator=random)
    rows = [row + row[:4] for row in rows]  # NLTK's Kneser-Ney doesn't sum to 1 if an n-gram only ever starts a row
    oracle = MLE(order) if smoothing == "none" else KneserNeyInterpolated(order, discount=0.75)
    oracle.fit([everygrams(list(map(str, row)), max_len=order) for row in rows], list("01234"))
    found = counted(rows, 5, order=order, smoothing=smoothing)(probe).log_probs().exp()[0]
    text = list(map(str, probe[0].tolist()))
    for at in range(order - 1, 25):
        history = tuple(text[at - order + 1 : at])
        if smoothing == "none" and not oracle.counts[history]:
            continue  # NLTK gives all zeros, and we back off
        expected = torch.tensor([oracle.score(word, history) for word in "01234"], dtype=torch.float64)
        # We also discount the unigrams towards the uniform, so that an unseen token is possible. NLTK doesn't.
        exact = smoothing == "none" or len({pair for row in rows for pair in zip(row, row[1:], strict=False)}) == 25  # noqa: RUF007
        assert torch.allclose(found[at], expected, atol=1e-12 if exact else 0.01)


def test_an_unseen_token_is_impossible_only_without_smoothing():
    row = torch.tensor([[0, 3]])
    assert counted([[0, 1, 2, 0]], 4, order=2, smoothing="none").log_prob(row)[0, 1] == -math.inf
    assert counted([[0, 1, 2, 0]], 4, order=2).log_prob(row)[0, 1] > -5


def test_an_ngram_counts_audio(data, tmp_path):
    model = tiny.fit("ngram", data, tmp_path, data__path=data / "audio", model__order=3)
    assert tiny.summary(tmp_path)["bits_per_sample"] < 8 and model.sample(seconds=0.01).values[0].shape == (40,)
