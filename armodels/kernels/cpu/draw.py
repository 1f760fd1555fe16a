"""From a distribution's parameters to a token: `sampling.controls` and `Distribution.draw`, restated."""

import math
from typing import NamedTuple

import numpy as np

from armodels.core.distributions import MIN_LOG_SCALE
from armodels.kernels.cpu.compiler import inlined, routine
from armodels.kernels.cpu.maths import ONE, ZERO, copy, exp, f32, from_bits, largest, total

BLOCK = 64  # tokens whose probabilities are added at once, on the way to the one drawn
INFINITY_BITS = 0x7F800000


class Rules(NamedTuple):
    """The head, and the controls in fp32."""

    vocab: int
    size: int
    mixture: bool
    guided: bool
    """The kernel then runs every row twice: all of them with their labels, then all of them without."""
    guidance: float
    repetition_penalty: float
    frequency_penalty: float
    presence_penalty: float
    temperature: float
    top_k: int
    top_p: float
    min_p: float


class Chunk(NamedTuple):
    """Some steps for some rows."""

    tokens: np.ndarray
    """(rows, steps). Negative where a token is to be drawn, and is then written."""
    noise: np.ndarray
    """(rows, steps, DRAWS)"""
    record: np.ndarray
    """(rows, steps, size), or of size 0."""
    seen: np.ndarray
    """(rows, vocab) as in `Tally`, or (rows, 0) without penalties."""
    drawn: np.ndarray
    rules: Rules


@routine
def drop_tail(gaps: np.ndarray, weights: np.ndarray, needed: float, by_count: np.bool_) -> None:
    """Keep the tokens of smallest gap that make up `needed`, in number or in weight, and those tied with them.

    Nothing is sorted. Positive floats are ordered as their bits are, so 31 halvings find the exact threshold.
    """
    low, high = 0, INFINITY_BITS
    while low < high:
        middle = (low + high) >> 1
        bound, kept = from_bits(middle), ZERO
        for token in range(len(gaps)):
            worth = weights[token]
            kept += (ONE if by_count else worth) if gaps[token] <= bound else ZERO
        low, high = (low, middle) if kept >= needed else (middle + 1, high)
    bound = from_bits(low)
    for token in range(len(gaps)):
        weights[token] *= ONE if gaps[token] <= bound else ZERO


@inlined
def invert(weights: np.ndarray, uniform: float) -> int:
    """The first token at which the running total reaches its share. Never one of no weight, whatever the rounding."""
    remaining, start = uniform * total(weights), 0
    for block in range(0, len(weights), BLOCK):
        weight = total(weights[block : block + BLOCK])
        if weight > ZERO:
            start = block
            if weight >= remaining:
                break
            remaining -= weight
    else:
        remaining = f32(np.inf)
    chosen = start
    for token in range(start, min(start + BLOCK, len(weights))):
        if weights[token] > ZERO:
            chosen = token
            remaining -= weights[token]
            if remaining <= ZERO:
                break
    return chosen


@inlined
def pick(logits: np.ndarray, weights: np.ndarray, uniform: float, rules: Rules) -> int:
    best, count = largest(logits), len(logits)
    if rules.temperature == ZERO:
        token = 0
        while token < count - 1 and logits[token] != best:
            token += 1
        return token
    sharpness, gaps = ONE / rules.temperature, logits
    for token in range(count):
        gaps[token] = (best - logits[token]) * sharpness
        weights[token] = exp(-gaps[token])
    if rules.top_k < count:
        drop_tail(gaps, weights, f32(rules.top_k), np.bool_(True))
    if rules.top_p < ONE:
        drop_tail(gaps, weights, rules.top_p * total(weights), np.bool_(False))
    if rules.min_p > ZERO:
        for token in range(count):
            weights[token] *= ONE if weights[token] >= rules.min_p else ZERO
    return invert(weights, uniform)


@inlined
def logistic_level(mean: float, log_scale: float, uniform: float, rules: Rules) -> int:
    scale = math.exp(min(max(log_scale, MIN_LOG_SCALE), -MIN_LOG_SCALE))
    value = mean + rules.temperature * scale * math.log(uniform / (1.0 - uniform))
    level = np.rint((value + 1) * (rules.vocab - 1) / 2)
    return int(min(level, rules.vocab - 1)) if level > 0 else 0  # which also catches NaN


@routine
def draw(chunk: Chunk, row: int, step: int, outputs: np.ndarray, scratch: np.ndarray) -> int:
    """Settle `chunk.tokens[row, step]`. `outputs` holds the head's parameters for each row, and is overwritten."""
    rules, seen, drawn = chunk.rules, chunk.seen[row], chunk.drawn[row]
    params, token = outputs[row][: rules.size], chunk.tokens[row, step]
    if rules.guided:
        plain = outputs[len(chunk.tokens) + row]
        for index in range(len(params)):
            params[index] = plain[index] + rules.guidance * (params[index] - plain[index])
    copy(params, chunk.record[row, step])
    if token >= 0:
        return token  # a prompt's tokens are in `seen` from the start
    for index in range(len(seen)):
        logit = params[index]
        if seen[index]:
            logit = logit / rules.repetition_penalty if logit > ZERO else logit * rules.repetition_penalty
        presence = rules.presence_penalty if drawn[index] > ZERO else ZERO
        params[index] = logit - rules.frequency_penalty * drawn[index] - presence
    choices = rules.size // 3 if rules.mixture else rules.size
    token = pick(params[:choices], scratch[:choices], chunk.noise[row, step, 0], rules)
    if rules.mixture:
        token = logistic_level(params[choices + token], params[2 * choices + token], chunk.noise[row, step, 1], rules)
    if len(seen):
        seen[token] = True
        drawn[token] += ONE
    chunk.tokens[row, step] = token
    return token
