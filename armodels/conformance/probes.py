"""The probes. Each returns what it established, or raises Failure with the first position that went wrong."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor

from armodels.conformance.field import measure_field
from armodels.conformance.subject import Subject, affordable, changed, gap, probe_length, random_condition
from armodels.core.condition import Condition
from armodels.core.domain import Domain
from armodels.core.network import Network
from armodels.models.ngram import NGram
from armodels.sampling.choice import choose_engine, engines_for
from armodels.sampling.controls import Controls
from armodels.sampling.engine import FREE, Engine, Job, NaiveEngine
from armodels.sampling.loop import Row, Sampler
from armodels.sampling.noise import uniform

TOLERANCE = {torch.float64: 1e-9, torch.float32: 1e-4}
NAIVE_STEPS = 6
ATTEMPTS = 3  # a narrow network can start in a bad place


class Failure(Exception):
    pass


def place(position: int, domain: Domain) -> str:
    if domain.grid is None:
        return f"position {position}"
    pixel, channel = divmod(position, domain.grid[2])
    row, column = divmod(pixel, domain.grid[1])
    colour = f", {('red', 'green', 'blue')[channel]}" if domain.grid[2] == 3 else ""
    return f"position {position} (row {row}, column {column}{colour})"


def share(tried: int, total: int) -> str:
    return f"all {total:,}" if tried == total else f"{tried:,} tried of {total:,}"


@torch.no_grad()
def causality(subject: Subject) -> str:
    """Changing tokens from i on changes no prediction at or before i."""
    network, row = subject.randomised()
    domain, length = subject.domain, row.shape[1]
    condition = random_condition(domain, 1, length)
    before = network(row, condition).params[0]
    positions = affordable(torch.arange(length), network, length)
    for position in positions:
        after = network(changed(row, slice(position, None), domain.vocab), condition).params[0]
        moved = (gap(before, after)[: position + 1] > TOLERANCE[torch.float64]).nonzero()
        if len(moved):
            raise Failure(
                f"the prediction at {place(int(moved[0]), domain)} changes with the tokens from position {position} on"
            )
    return f"no prediction sees its own token or a later one (positions: {share(len(positions), length)})"


def receptive_field(subject: Subject) -> str:
    """Every token in the stated receptive field matters, and none outside it."""
    field, domain = measure_field(subject), subject.domain
    prediction = f"the prediction at {place(field.target, domain)}"
    if field.stray > TOLERANCE[torch.float64]:
        raise Failure(f"{prediction} depends on tokens outside the stated field")
    if field.blind:
        sketch = f"\n{field.sketch()}" if domain.grid else ""
        raise Failure(f"{prediction} is blind to {place(field.blind[0], domain)}, {len(field.blind)} in all{sketch}")
    return f"every token in the field matters ({share(len(field.tried), int(field.stated.sum()))}), and none outside it"


@torch.no_grad()
def normalisation(subject: Subject) -> str:
    """On a tiny domain, the probabilities of all sequences add up to 1."""
    colour = subject.domain.grid is not None and subject.domain.grid[2] > 1
    tiny = subject.shrunk(3, 2, 1 if colour else 3)
    network, _ = tiny.randomised()
    vocab, length = tiny.domain.vocab, tiny.domain.length or 6
    rows = torch.arange(vocab**length)[:, None] // vocab ** torch.arange(length) % vocab
    condition = random_condition(tiny.domain, 1, length).map(lambda part: part.expand(len(rows), *part.shape[1:]))
    total = network.log_prob(rows, condition).sum(1).exp().sum().item() / (vocab if tiny.domain.first_given else 1)
    if not abs(total - 1) < TOLERANCE[torch.float64]:
        raise Failure(f"the probabilities of all {len(rows)} sequences add up to {total:.9f}")
    return f"the probabilities of all {len(rows)} sequences of {length} tokens add up to 1"


@torch.no_grad()
def engine_gap(engine: type[Engine], network: Network, prompts: Sequence[Tensor], length: int) -> Tensor:
    """For each position drawn, how far the engine's distribution is from the full pass's, in nats at most."""
    condition = random_condition(network.domain, len(prompts), length).to(network.device)
    job = Job(network, prompts, length, condition, Controls())
    forced = torch.full((len(prompts), length), FREE)
    for row, prompt in zip(forced, prompts, strict=True):
        row[: len(prompt)] = prompt
    running, parts, records = engine(job), [forced[:, : job.start]], []
    for positions in torch.arange(job.start, length).split(37):  # state must survive between chunks of any size
        start, stop = int(positions[0]), int(positions[-1]) + 1
        records.append(torch.zeros(len(prompts), stop - start, network.head.size, dtype=network.dtype))
        parts.append(running.advance(uniform(0, range(len(prompts)), start, stop), forced[:, start:stop], records[-1]))
    full = network(torch.cat(parts, dim=1).to(network.device), condition)
    expected, found = full.params[:, job.start :].cpu(), torch.cat(records, dim=1)
    return gap(expected, found).amax(0)


def agreement(network: Network, row: Tensor, scale: float = 1.0) -> str:
    """Every engine gives the full pass's distributions: from the start, and after prompts of unequal length."""
    single = copy.deepcopy(network).float() if network.dtype == torch.float64 else network
    first, length = int(network.domain.first_given), row.shape[1]
    late = max(first, length - NAIVE_STEPS)
    for engine in engines_for(single):
        served = network if engine.refusal(network) is None else single
        early = min(length, first + NAIVE_STEPS) if engine is NaiveEngine else length
        for starts, stop in (((first, first), early), ((late, min(late + 2, length), late), length)):
            gaps = engine_gap(engine, served, [row[0, :start] for start in starts], stop)
            if len(wrong := (gaps > scale * TOLERANCE[served.dtype]).nonzero()):
                where = place(starts[0] + int(wrong[0]), network.domain)
                raise Failure(f"{engine.name} differs from the full pass by {gaps[wrong[0]].item():.1e} at {where}")
    return f"{', '.join(engine.name for engine in engines_for(single))} match the full pass over {length:,} tokens"


def engines(subject: Subject) -> str:
    return agreement(*subject.randomised())


def trained_engines(network: Network) -> str:
    """`agreement`, with the network's own weights, on a row that it draws itself."""
    large = sum(weight.numel() for weight in network.parameters()) > 2e7
    length = min(probe_length(network), 128 if large else network.domain.length or 2048)
    row = draw(network, torch.zeros(int(network.domain.first_given), dtype=torch.long), length, Controls())[0]
    with torch.no_grad():  # rounding grows with the outputs, and trained ones can be in the hundreds
        outputs = network(row[None], random_condition(network.domain, 1, length)).params
    return agreement(network, row[None], max(1.0, outputs.nan_to_num(0, 0, 0).abs().max().item() / 4))


def draw(
    network: Network, prompt: Tensor, length: int, controls: Controls, condition: Condition | None = None
) -> tuple[Tensor, str]:
    engine = choose_engine("auto", network)
    chunks = Sampler(network, engine, controls, 0).run(
        [Row(0, prompt, length)], condition or random_condition(network.domain, 1, length)
    )
    return torch.cat([prompt, *(tokens for _, tokens in chunks)]), engine.name


def memorisation(subject: Subject) -> str:
    """Trained on one example, the network reproduces it."""
    symbols = subject.domain.values == "symbols"
    small = subject.shrunk(16 if symbols else 8, 3, 4)
    domain = small.domain
    # The last symbol may be the start token. The lowest and highest levels can trap a mixture in one wide component.
    tokens = torch.arange(int(not symbols), domain.vocab - 1) if domain.vocab > 2 else torch.arange(2)
    # With no repeats, even a model that sees one token can learn it.
    example = tokens[torch.randint(len(tokens), (domain.length,)) if domain.length else torch.randperm(len(tokens))]
    condition = random_condition(domain, 1, len(example))
    for _ in range(ATTEMPTS):
        network = small.build()
        if not network.sees(1).any():
            return "not applicable: this model sees no earlier token"
        if isinstance(network, NGram):  # Kneser-Ney counts predecessors, so the example is given one
            network.count([torch.cat([torch.tensor([domain.vocab - 1]), example])] * 8)
        else:
            _overfit(network, example[None], condition)
        given = int(domain.first_given or isinstance(network, NGram))  # neither has a start token
        drawn, engine = draw(network, example[:given], len(example), Controls(temperature=0), condition)
        if not len(wrong := (drawn != example).nonzero()):
            return f"learns an example of {len(example)} tokens, and the {engine} engine reproduces it"
    raise Failure(f"after training on one example, greedy sampling departs from it at {place(int(wrong[0]), domain)}")


def _overfit(network: Network, example: Tensor, condition: Condition, steps: int = 1500) -> None:
    optimizer = torch.optim.Adam(network.parameters(), lr=5e-3)
    for step in range(steps):
        scores = network.log_prob(example, condition)
        if scores.min() > -0.2:  # every token is by far the likeliest
            return
        optimizer.param_groups[0]["lr"] = 5e-3 * (1 - step / steps)
        optimizer.zero_grad()
        scores.mean().neg().backward()
        optimizer.step()
