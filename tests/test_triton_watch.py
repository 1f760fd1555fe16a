"""Makes Triton's interpreter show what a GPU would: stray addresses, races, and steps replayed without Python.

The interpreter runs one program at a time, and all its threads at once, so by itself it can see none of these.
"""

from functools import partial

import numpy as np
import torch
from test_gpu_checks import Tape
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from armodels.kernels.gpu import graphs


class Span:
    """A kernel's argument, with when each element was last written, and first and last read. 0 is never."""

    def __init__(self, tensor):
        self.start, self.size, self.stop = tensor.data_ptr(), tensor.element_size(), tensor.data_ptr() + tensor.nbytes
        self.written, self.first_read, self.read = np.zeros((3, tensor.numel()), np.int32)


class Launch:
    """Time moves on at each barrier and each new program. Accesses at one time may be by different threads."""

    def __init__(self, arguments):
        self.spans = [Span(part) for part in tree_leaves(arguments) if torch.is_tensor(part)]
        self.spans.sort(key=lambda span: span.start - span.stop)  # a view is counted with the tensor that holds it
        self.time = self.program_began = 0
        self.loaded = set()

    def barrier(self):
        self.time += 1

    def next_program(self):
        self.program_began = self.time = self.time + 1

    def access(self, pointers, mask, storing):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)].astype(np.int64)
        if not addresses.size:
            return
        low, high = addresses.min(), addresses.max()
        span = next((span for span in self.spans if span.start <= low and high < span.stop), None)
        assert span is not None, "an address is outside the kernel's arguments"
        cells = (addresses - span.start) // span.size
        # A value that is stored over just what one load read depends on that load, and so comes after it.
        update = storing and addresses.tobytes() in self.loaded
        earlier = [span.written[cells]]
        if storing:
            assert len(np.unique(cells)) == len(cells), "two threads store to one address"
            earlier += [span.first_read[cells]] + [span.read[cells]] * (not update)
        for index, times in enumerate(earlier):
            assert not ((times > 0) & (times < self.program_began)).any(), "another program uses this address"
            assert index == 1 or not (times == self.time).any(), "there is no barrier since this address was used"
        if storing:
            span.written[cells] = self.time
        else:
            span.first_read[cells[span.first_read[cells] == 0]] = self.time
            span.read[cells] = self.time
            self.loaded.add(addresses.tobytes())


def watch_the_interpreter():
    from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

    run, launch, tape = InterpretedFunction.run, None, None

    def watched_run(kernel, *arguments, **options):
        nonlocal launch
        if tape is not None:
            tape.calls.append((partial(watched_run, kernel), (arguments, options), None))
        with _disable_current_modes():
            launch = Launch(arguments)
            run(kernel, *arguments, **options)

    def capture(work, device):
        nonlocal tape
        try:
            with Tape() as tape:
                work()
            return tape.replay
        finally:
            tape = None

    def before(name, hook):
        method = getattr(interpreter_builder, name)
        setattr(interpreter_builder, name, lambda *given, **named: (hook(*given), method(*given, **named))[1])

    before("set_grid_idx", lambda *_: launch.next_program())
    before("create_barrier", lambda: launch.barrier())
    before("create_masked_load", lambda pointers, mask, *_: launch.access(pointers, mask, storing=False))
    before("create_masked_store", lambda pointers, _, mask, *rest: launch.access(pointers, mask, storing=True))
    InterpretedFunction.run, graphs.capture = watched_run, capture
