"""The sampling loop: rows into batches, batches into chunks."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import torch
from torch import Tensor

from armodels.core.condition import Condition
from armodels.core.errors import UserError
from armodels.core.network import Network
from armodels.models.transformer import Transformer
from armodels.sampling.controls import Controls
from armodels.sampling.engine import FREE, Engine, Job
from armodels.sampling.fused import FusedEngine
from armodels.sampling.noise import uniform
from armodels.sampling.precision import rounded
from armodels.sampling.stopping import Reason, Rule

CHUNK_SECONDS = 0.05  # short enough for streaming, stop rules and Ctrl-C; long enough to hide the loop's own cost
CHUNK_TOKENS = 1 << 20
FUSED_ROWS = 384  # more rows than this at once would take more memory, and be no faster
CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
PROMPT_SPREAD = 32  # rows share a batch if their prompts differ by this much, or by what they will draw


@dataclass
class Row:
    index: int
    """Picks the row's noise, and its row of the condition."""
    prompt: Tensor
    end: int
    """The most tokens that it may hold, prompt included."""
    rules: Sequence[Rule] = ()
    reason: Reason | None = field(default=None, init=False)
    """Why it ended, once it has."""
    drawn: int = field(default=0, init=False)

    def take(self, tokens: Tensor, position: int) -> Tensor:
        """The part of a chunk, which starts at `position`, that is new and belongs to this row."""
        # With a thousand rows, slicing and `len` would cost more than a GPU's sampling.
        first, last, size = max(0, self.prompt.numel() - position), self.end - position, tokens.numel()
        new = tokens[first:last] if first or last < size else tokens
        for count, token in enumerate(new.tolist() if self.rules else (), 1):
            self.reason = next(filter(None, (rule(token) for rule in self.rules)), None)
            if self.reason:
                new = new[:count]
                break
        if self.reason is None and size >= last:
            self.reason = "length"
        self.drawn += new.numel()
        return new


@dataclass(frozen=True)
class Sampler:
    network: Network
    engine: type[Engine]
    controls: Controls
    seed: int
    precision: int = 32
    batch_size: int | None = None

    def run(self, rows: Sequence[Row], condition: Condition) -> Iterator[tuple[Row, Tensor]]:
        """Yield each row's new tokens, piece by piece, until every row has a reason."""
        for batch in self._batches(rows):
            yield from self._run_batch(batch, condition)

    def _run_batch(self, rows: Sequence[Row], condition: Condition) -> Iterator[tuple[Row, Tensor]]:
        indices = [row.index for row in rows]
        condition = condition.map(lambda part: part[indices]).to(self.network.device)
        prompts = [row.prompt for row in rows]
        network = self.network if self.engine is FusedEngine else rounded(self.network, self.precision)
        job = Job(network, prompts, max(row.end for row in rows), condition, self.controls, self.precision)
        engine = self.engine(job)
        position, steps = job.start, 1
        while live := [(slot, row) for slot, row in enumerate(rows) if row.reason is None]:
            stop = min(position + steps, max(row.end for _, row in live))
            forced = torch.full((len(rows), stop - position), FREE)
            for slot, prompt in enumerate(prompts):
                if prompt.numel() > position:
                    forced[slot, : len(prompt) - position] = prompt[position:stop]
            began = time.perf_counter()
            tokens = engine.advance(uniform(self.seed, indices, position, stop, network.device), forced).unbind()
            fitting = int(steps * CHUNK_SECONDS / (time.perf_counter() - began + 1e-9))
            for slot, row in live:
                yield row, row.take(tokens[slot], position)
            position, steps = stop, max(1, min(8 * steps, fitting, CHUNK_TOKENS // len(rows)))

    def _batches(self, rows: Sequence[Row]) -> Iterator[list[Row]]:
        size = self._batch_size(rows)
        batch: list[Row] = []
        for row in sorted(rows, key=lambda row: len(row.prompt)):
            spread = len(row.prompt) - len(batch[0].prompt) if batch else 0
            if len(batch) == size or spread > max(PROMPT_SPREAD, row.end - len(row.prompt)):
                yield batch
                batch = []
            batch.append(row)
        yield batch

    def _batch_size(self, rows: Sequence[Row]) -> int:
        """As many rows as were asked for and fit in memory. If not even one fits, the request is refused."""
        network, length = self.network, max(row.end for row in rows)
        twins, free = 2 if self.controls.guided else 1, free_memory(network.device)
        if self.engine is FusedEngine:
            held, margin, wanted = FusedEngine.row_bytes(network, length), 1, self.batch_size or FUSED_ROWS
        else:  # the margin covers a prefill's activations
            held = _cache_bytes(network, length)
            margin, wanted = 8, self.batch_size or len(rows)
        if twins * held > free:
            raise UserError(
                f"A sample of {length:,} tokens needs {twins * held / 1e9:,.1f} GB for its cache, "
                f"and {free / 1e9:,.1f} GB is free. Lower length."
            )
        if self.engine.name == "naive":
            held += length * (4 * network.head.size + (1 << 15))
        row_bytes = twins * (margin * held + 64 * network.head.size)  # the controls copy the logits
        return max(1, min(wanted, free // 2 // row_bytes))


def _cache_bytes(network: Network, length: int) -> int:
    """Of one row. A Transformer's may be too large to allocate, so that is scaled up from its smallest."""
    if isinstance(network, Transformer):
        return network.new_cache(1, 1).nbytes * network.slots(length) // network.slots(1)
    return network.new_cache(1, length).nbytes if network.has_cache else 0


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        reusable = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + reusable
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # a container's limit is not the machine's
        free = min(free, int(CONTAINER_LIMIT.read_text()) - psutil.Process().memory_info().rss)
    return free


def check_fits(rows: int, length: int, expansion: int = 1) -> None:
    """Refuse samples too large to return. Each token is held twice, and decodes to `expansion` values."""
    needed, free = rows * (length * (12 + 12 * expansion) + 1024), free_memory(torch.device("cpu"))
    if needed > free:
        raise UserError(
            f"{rows:,} samples of {length:,} tokens need {needed / 1e9:,.0f} GB, and {free / 1e9:,.0f} GB is free. "
            "Lower n or length."
        )
