"""`Model.sample` and `Model.stream`, on text models with random weights or a known script."""

import json

import pytest
import torch
from text_zoo import CORPUS, foreign, own, random_model

from armodels import Model, UserError
from armodels.core.heads import Head
from armodels.core.network import Network
from armodels.sampling import loop
from armodels.sampling.choice import engines_for

PROMPTS = ["", "T", "The cat sat", "Le café ☃", "the other cat ate. " * 4]
CONTROLS = {"temperature": 0.9, "top_p": 0.95, "repetition_penalty": 1.3, "frequency_penalty": 0.4}


@pytest.fixture
def model():
    return random_model(own("chars", packed=False), context=16)


class Reciter(Network):
    """Says its script. With `jump`, it starts from where the row's first token stands in it."""

    def __init__(self, script, domain, jump):
        super().__init__(None, domain)
        self.head, self.script, self.jump = Head(domain.vocab), script, jump
        self.register_buffer("logits", 50 * torch.eye(domain.vocab))

    def features(self, tokens, condition):
        first = (tokens[:, :1] == self.script).int().argmax(1, keepdim=True) * self.jump
        return self.logits[self.script[(first + torch.arange(tokens.shape[1])) % len(self.script)]]


def reciting(text, kind="chars", jump=False):
    codec = own(kind)
    return Model(Reciter(codec.encode_corpus([text], training=True)[0], codec.domain, jump), codec, precision=32)


def rows(samples):
    return [row[:length].tolist() for row, length in zip(samples.tokens, samples.lengths, strict=True)]


def test_temperature_zero_is_greedy(model):
    samples = model.sample(n=2, length=30, temperature=0)
    assert samples.tokens.equal(model.network(samples.tokens).log_probs().argmax(-1))
    assert samples.log_probs.isfinite().all()


def test_top_k_beyond_the_vocabulary_changes_nothing(model):
    plain = rows(model.sample(n=2, length=30, seed=0))
    assert rows(model.sample(n=2, length=30, seed=0, top_k=1000)) == plain
    assert rows(model.sample(n=2, length=30, seed=0, top_k=3)) != plain


@pytest.mark.parametrize("prompt", ["☃ Ω 𝄞", "Well, it's café ${x} 123!", "<|endoftext|>", " a\n"])
def test_any_prompt_reaches_the_model_as_typed(model, prompt):
    samples = model.sample(prompt=prompt, length=4, seed=0)
    assert samples.values[0].startswith(prompt) and model.decode(samples.tokens[0, :-4]) == prompt


def test_rows_from_one_prompt_are_independent_from_the_first_token(model):
    first = model.sample(prompt="The", n=4000, length=1, seed=0, top_k=4).tokens[:, -1]
    best = model.network(model.encode("The?")[None]).log_probs()[0, -1].topk(4)
    shares = (first[:, None] == best.indices).float().mean(0)
    torch.testing.assert_close(shares, best.values.softmax(0), atol=0.03, rtol=0)
    assert (first[1:] == first[:-1]).float().mean().item() == pytest.approx(shares.square().sum().item(), abs=0.03)


def test_a_fresh_seed_is_reported_and_repeats_the_sample(model):
    first, second = model.sample(length=20), model.sample(length=20)
    assert rows(first) == rows(model.sample(length=20, seed=first.seed)) != rows(second)


@pytest.mark.parametrize(
    "codec", [own("chars"), foreign("byte_level"), foreign("metaspace")], ids=["own", "gpt", "llama"]
)
def test_unequal_prompts_continue_as_if_alone(codec):
    model, options = random_model(codec, context=16), {**CONTROLS, "temperature": 0, "length": 20}
    together, alone = (
        model.sample(prompt=PROMPTS, **options),
        [model.sample(prompt=text, **options) for text in PROMPTS],
    )
    assert rows(together) == [rows(one)[0] for one in alone]
    assert together.values == [one.values[0] for one in alone]
    assert all(value.startswith(prompt) for value, prompt in zip(together.values, PROMPTS, strict=True))
    torch.testing.assert_close(together.log_probs, torch.cat([one.log_probs for one in alone]), atol=1e-3, rtol=0)


def test_samples_depend_on_neither_batch_nor_chunk_nor_engine(model, monkeypatch):
    options = {**CONTROLS, "prompt": PROMPTS[:4], "n": 2, "length": 24, "seed": 0, "stop": ["e", "A"]}
    expected = model.sample(**options, engine="naive")
    assert set(expected.reasons) == {"length", "stop_string"}
    for engine in engines_for(model.network):
        for batch_size, seconds in [(1, 1e6), (3, 0), (None, 1e6)]:
            monkeypatch.setattr(loop, "CHUNK_SECONDS", seconds)
            samples = model.sample(**options, engine=engine.name, batch_size=batch_size)
            assert (rows(samples), samples.values, samples.reasons) == (
                rows(expected),
                expected.values,
                expected.reasons,
            )
            assert samples.engine == engine.name


def test_more_rows_and_more_tokens_leave_the_first_alone(model):
    assert model.sample(n=5, length=30, seed=1).tokens[:2, :10].equal(model.sample(n=2, length=10, seed=1).tokens)


def test_log_probs_are_the_models_own_over_new_tokens(model):
    samples = model.sample(prompt=PROMPTS, length=25, seed=0, stop="e", **CONTROLS)
    for row, start, actual in zip(rows(samples), samples.prompt_lengths, samples.log_probs, strict=True):
        tokens = torch.tensor([row])
        assert actual.item() == pytest.approx(model.network(tokens).log_prob(tokens)[0, start:].sum().item(), abs=1e-3)


def test_cost_a_token_is_steady_far_beyond_the_context(model):
    read = []
    model.network.embedding.register_forward_hook(lambda _, inputs, __: read.append(inputs[0].shape[1]))
    samples = model.sample(length=320, temperature=0, engine="cached")
    assert samples.lengths.tolist() == [320] and max(read) <= 16
    assert sum(read[80:160]) == sum(read[240:320]) <= 2 * 80
    assert samples.tokens.equal(model.network(samples.tokens).log_probs().argmax(-1))


@pytest.mark.parametrize(
    ("kind", "script", "prompt", "stop", "expected"),
    [
        ("chars", "xaabyz", "", "ab", "xa"),
        ("chars", "one two three", "", ["three", "e t"], "on"),
        ("chars", "xabcdy", "", ["abcd", "bc"], "xa"),
        ("chars", "ab, cab.", "ab", "ab", "ab, c"),
        ("chars", "xab, ab.", "xa", "ab", "xab, "),
        ("bytes", "é日本語", "", "本", "é日"),
        ("bpe", "The cat sat on", "", " ca", "The"),
        ("bpe", "The cat sat on", "", "at s", "The c"),
    ],
)
def test_stop_strings(kind, script, prompt, stop, expected):
    model = reciting(script, kind)
    samples = model.sample(prompt=prompt, stop=stop, temperature=0)
    assert (samples.values, samples.reasons) == ([expected], ["stop_string"])
    assert prompt + "".join(model.stream(prompt=prompt, stop=stop, temperature=0)) == expected
    stops = [stop] if isinstance(stop, str) else stop
    last, earlier = (model.decode(part)[len(prompt) :] for part in (samples.tokens[0], samples.tokens[0, :-1]))
    assert any(string in last for string in stops) and not any(string in earlier for string in stops)


def test_each_row_ends_for_its_own_reason():
    model = reciting("0123456789abcdef;ghi!jkl", jump=True)
    samples = model.sample(prompt=["0", "d", "g", "j"], length=6, stop=";g", stop_tokens=ord("!"), temperature=0)
    assert samples.reasons == ["length", "stop_string", "stop_token", "end"]
    assert samples.values == ["0123456", "def", "ghi!", "jkl"]
    assert samples.lengths.tolist() == [7, 5, 4, 4] and samples.tokens[3, 3] == model.codec.ends[0]


@pytest.mark.parametrize("length", [3, 4, 10])
def test_a_stream_releases_what_never_became_a_stop_string(length, monkeypatch):
    monkeypatch.setattr(loop, "CHUNK_SECONDS", 0)
    assert "".join(reciting("xabyab").stream(stop="abc", length=length, temperature=0)) == "xabyab"[:length]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"loop_ngram": 3}, "xy" + "abc" * 4),
        ({"loop_ngram": 8, "loop_repeats": 2}, "xy" + "abc" * 2),
        ({"loop_ngram": 2}, None),
        ({}, None),
    ],
)
def test_loops(options, expected):
    samples = reciting("xy" + "abc" * 20).sample(length=32, temperature=0, **options)
    assert (samples.values, samples.reasons) == ([expected or "xy" + "abc" * 10], ["loop" if expected else "length"])


def test_a_stream_is_the_sample_in_whole_characters(model, monkeypatch):
    monkeypatch.setattr(loop, "CHUNK_SECONDS", 0)
    assert list(reciting("é日🙂", "bytes").stream(temperature=0)) == ["é", "日", "🙂"]
    options = {"prompt": CORPUS[1], "length": 40, "seed": 0}
    assert [CORPUS[1] + "".join(model.stream(**options))] == model.sample(**options).values


@pytest.mark.parametrize(
    ("name", "contents", "prompts"),
    [
        ("prompts.txt", "The cat\r\n\r\n café \n", ["The cat", " café "]),
        ("prompts.jsonl", json.dumps({"text": "two\nlines"}) + '\n{"text": "b"}\n', ["two\nlines", "b"]),
    ],
)
def test_prompt_file(model, tmp_path, name, contents, prompts):
    (tmp_path / name).write_bytes(contents.encode())
    samples = model.sample(prompt_file=tmp_path / name, n=2, length=5, seed=0)
    assert rows(samples) == rows(model.sample(prompt=prompts, n=2, length=5, seed=0))
    assert [model.decode(torch.tensor(row[:-5])) for row in rows(samples)] == [prompts[i // 2] for i in range(4)]


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"n": 0}, "n=0"),
        ({"length": 0}, "length=0"),
        ({"top_p": 2}, "top_p=2"),
        ({"seed": -1}, "seed=-1"),
        ({"stop": ""}, "stop"),
        ({"stop_tokens": 10_000}, "stop_tokens"),
        ({"loop_repeats": 1}, "loop_repeats"),
        ({"temprature": 1}, "temperature"),
        ({"engine": "warp"}, "engine"),
        ({"guidance": 2}, "conditional"),
        ({"seconds": 1}, "audio"),
        ({"chat": True}, "needs a prompt"),
        ({"prompt": "a", "prompt_file": "a.txt"}, "not both"),
        ({"prompt_file": "absent.txt"}, "absent.txt"),
    ],
)
def test_bad_requests_are_refused_before_any_work(model, options, named, monkeypatch):
    monkeypatch.setattr(loop.Sampler, "run", lambda *_: pytest.fail("sampling began"))
    for call in (model.sample, model.stream):
        with pytest.raises(UserError, match=named):
            call(**options)


def test_the_hooks_that_run_are_those_registered_now():
    model, calls = random_model(own("chars")), []
    model.precision = 16
    for name in "ab":
        with model.network.embedding.register_forward_hook(lambda *_, name=name: calls.append(name)):
            model.sample(length=1, seed=0)
    assert calls == ["a", "b"]


def test_a_cache_too_large_is_refused_before_it_is_allocated(monkeypatch):
    model = random_model(own("chars"), context=1024)
    needed, made, new_cache = model.network.new_cache(1, 1000).nbytes, [], model.network.new_cache
    monkeypatch.setattr(model.network, "new_cache", lambda *given: made.append(new_cache(*given)) or made[-1])
    monkeypatch.setattr(loop, "free_memory", lambda device: needed - 1)
    with pytest.raises(UserError, match="Lower length"):
        model.sample(length=1000, engine="cached")
    assert max(cache.nbytes for cache in made) < needed / 8
