"""The cached engine on a GPU: the step, the controls and the draw, replayed as one CUDA graph."""

import copy
import logging
from functools import partial

import torch
from torch import Tensor

from armodels.core.distributions import Distribution
from armodels.core.network import Cache, Network, put, take
from armodels.kernels.gpu.feed import Feed
from armodels.kernels.gpu.graphs import CaptureError, Graphs, Shelf
from armodels.sampling.controls import Tally
from armodels.sampling.derived import derived, is_hooked
from armodels.sampling.engine import CachedEngine, Job
from armodels.sampling.rehearsal import NotReplayable, layout, rehearse, static_step, staying_in_place, tensors

log = logging.getLogger(__name__)


class Stage:
    """Graphs, and every tensor that they read or write but the weights."""

    cache: Cache
    tally: Tally | None

    def __init__(self, params: Tensor, rows: int) -> None:
        self.feed, self.graphs = Feed(rows, params.device), Graphs(params.device)
        self.clock = self.feed.tokens.new_zeros(())
        self.last = self.feed.tokens.new_zeros(len(params))
        self.params = torch.empty_like(params[:rows])


class GraphEngine(CachedEngine):
    """Steps that can't be replayed are run as they are, so this serves every network that has a cache."""

    @classmethod
    def refusal(cls, network: Network) -> str | None:
        elsewhere = None if network.device.type == "cuda" else "graphs need a GPU"
        return super().refusal(network) or elsewhere

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.obstacle: str | None = None
        """Why steps aren't being replayed, if they aren't."""
        with job.on_device():
            first = self.predict(None)
            self.first: Distribution | None = first
            try:
                self.stage = self._borrow_stage(first.params)
            except NotReplayable as obstacle:
                self._stop_replaying(obstacle)
                self.stage = Stage(first.params, len(job.prompts))

    def _borrow_stage(self, params: Tensor) -> Stage:
        """Move the cache and the tally into tensors whose graphs an earlier call may have left."""
        job, rows = self.job, len(self.job.prompts)
        if any(map(is_hooked, job.network.modules())):
            raise NotReplayable("it has a hook")
        key = (rows, job.controls.in_use, layout(self.cache))
        shelf = derived(job.network, "graphs", Shelf)
        stage = shelf.lend(self, key, partial(Stage, params, rows))
        if stage.graphs.replays:
            for kept, fresh in zip(tensors([stage.cache, stage.tally]), tensors([self.cache, self.tally]), strict=True):
                kept.copy_(fresh)
            stage.cache.position = self.cache.position
        else:  # a copy, since the next borrower will write over it, and the condition is the caller's
            stage.cache, stage.tally = copy.deepcopy((self.cache, self.tally))
        stage.clock.fill_(self.cache.position)
        self.cache, self.tally = stage.cache, stage.tally
        return stage

    def _stop_replaying(self, obstacle: Exception) -> None:
        self.obstacle = str(obstacle)
        log.info("%s is sampled without CUDA graphs: %s", type(self.job.network).__name__, obstacle)

    def advance(self, noise: Tensor, forced: Tensor, record: Tensor | None = None) -> Tensor:
        with self.job.on_device():
            return self.stage.feed.through(self._run, noise, forced, record)

    def _run(self, steps: int, record: Tensor | None) -> None:
        for step in range(steps):
            if self.first is not None:
                self._draw(self.first)
                self.first = None
            elif self.obstacle is not None or not self._replay():
                self._draw(self.predict(self.stage.last.clone()))  # a cache may keep the token that it is given
            if record is not None:
                record[step] = self.stage.params

    def _replay(self) -> bool:
        """Take one step in a way that keeps the graphs valid. False if no step was taken."""
        network, stage, cache = self.job.network, self.stage, self.cache
        phase, taken = network.phase(cache.position), False
        try:
            if phase is not None and phase not in stage.graphs.replays:
                rehearse(network, stage.last, cache, phase)
            taken = True  # whatever fails below, it fails after the step
            if phase is None:
                with staying_in_place(cache):
                    self._draw(self.predict(stage.last.clone()))
                stage.clock.fill_(cache.position)
            else:
                try:
                    stage.graphs.run(phase, partial(self._static_step, phase))
                finally:
                    cache.position += 1
        except (NotReplayable, CaptureError) as obstacle:
            stage.graphs.replays.clear()
            self._stop_replaying(obstacle)
        return taken

    def _static_step(self, phase: int) -> None:
        self._draw(static_step(self.job.network, self.stage.last, self.cache, self.stage.clock, phase))

    def _draw(self, distribution: Distribution) -> None:
        stage, feed = self.stage, self.stage.feed
        noise, forced = (take(part, feed.step, dim=0)[0] for part in (feed.noise, feed.tokens))
        token, params = self.settle(distribution, noise, forced, shortlist=distribution.vocab)
        put(feed.tokens, feed.step, token[None, : len(forced)], dim=0)
        stage.last.copy_(token)
        stage.params.copy_(params)
        feed.step += 1
