"""Check and time sampling on a GPU, against peers in the same run. Prints a table and writes JSON.

Each measurement has a process of its own, so a missing package, a CUDA fault or a hang costs only that one.
"""

import json
import platform
import subprocess
import sys
import time
from argparse import SUPPRESS, ArgumentParser, Namespace
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import import_module, metadata
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # run as a script, it doesn't see its own package

from benchmarks.gpu_rows import targets

# The checks time nothing, so they run side by side. Meanwhile the compiled peers fill torch.compile's disk cache.
CHECKS = ("checks.parity", "checks.transformer", "checks.pixelcnn", "checks.wavenet", "checks.vq_transformer")
COMPILED = tuple(f"peers.{name}" for name in ("gpt_fast_10m", "gpt_fast_124m", "gpt_fast_batch", "hf_10m", "hf_124m"))
TIMED = (
    *(f"ours.{name}" for name in ("wavenet", "pixelcnn", "transformer", "codes", "training_step", "first_call")),
    *(f"peers.{name}" for name in ("vocoder", "generative", "llamagen")),
    *COMPILED,
)
CHECKS_SHARE, ONE_SHARE = 0.3, 0.2  # of the time limit
PACKAGES = ("torch", "triton", "transformers", "wavenet-vocoder")


def measure_here(arguments: Namespace) -> None:
    import torch

    module, name = arguments.worker.split(".")
    torch.manual_seed(0)
    for key, value in getattr(import_module(f"benchmarks.gpu_rows.{module}"), name)(arguments):
        with arguments.out.open("a") as file:  # at once, so that a later failure doesn't lose it
            print(json.dumps([key, value]), file=file)


def measure(name: str, seconds: float) -> dict[str, Any]:
    if seconds < 1:
        return {"figures": {}, "error": "no time was left for it"}
    began, error = time.monotonic(), None
    with TemporaryDirectory() as folder:
        (lines := Path(folder, "lines")).touch()
        command = [sys.executable, __file__, *sys.argv[1:], "--worker", name, "--out", str(lines)]
        with Path(folder, "log").open("w+") as log:  # a pipe would stay open in a compiler's own processes
            try:
                if status := subprocess.run(command, stdout=log, stderr=log, timeout=seconds).returncode:
                    log.seek(0)
                    error = log.read()[-3000:].strip() or f"exit status {status}"
            except subprocess.TimeoutExpired:
                error = f"stopped after {seconds:.0f} s"
        figures = dict(map(json.loads, lines.read_text().splitlines()))
    print(f"{name}: {error.splitlines()[-1] if error else 'done'}", file=sys.stderr, flush=True)
    return {"figures": figures, "error": error, "seconds": round(time.monotonic() - began, 1)}


def machine(arguments: Namespace) -> dict[str, str]:
    import torch

    if not (arguments.smoke or torch.cuda.is_available()):
        sys.exit("PyTorch finds no GPU. --smoke tries this script on a CPU.")
    device = "none: a smoke run, whose figures mean nothing" if arguments.smoke else torch.cuda.get_device_name()
    found = {"gpu": device, "python": platform.python_version()}
    for name in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def parse() -> Namespace:
    parser = ArgumentParser("python benchmarks/gpu.py", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CHECKS + TIMED, metavar="NAME", help=", ".join(CHECKS + TIMED))
    parser.add_argument("--out", type=Path, default=Path("gpu-results.json"))
    parser.add_argument("--seconds", type=float, default=460, help="the limit for the whole run")
    parser.add_argument("--smoke", action="store_true", help="tiny models on a CPU, to try the script itself")
    parser.add_argument("--gpt-fast", type=Path, help="a checkout of pytorch-labs/gpt-fast")
    parser.add_argument("--pytorch-generative", type=Path, help="a checkout of EugenHotaj/pytorch-generative")
    parser.add_argument("--llamagen", type=Path, help="a checkout of FoundationVision/LlamaGen")
    parser.add_argument("--worker", help=SUPPRESS)
    return parser.parse_args()


def main() -> None:
    arguments = parse()
    if arguments.worker:
        measure_here(arguments)
        return
    deadline, results = time.monotonic() + arguments.seconds, {}
    report: dict[str, Any] = {"machine": machine(arguments), "measurements": results}
    waiting = list(arguments.only or CHECKS + TIMED)
    side_by_side = not (arguments.only or arguments.smoke)
    if side_by_side:
        with ThreadPoolExecutor(len(CHECKS + COMPILED)) as pool:
            found = pool.map(lambda name: measure(name, CHECKS_SHARE * arguments.seconds), CHECKS + COMPILED)
            results |= zip(CHECKS, found, strict=False)  # the peers' times are dropped: they shared the GPU
        waiting = list(TIMED)
    for name in waiting:
        left = deadline - time.monotonic()
        results[name] = measure(name, left if arguments.only else min(left, ONE_SHARE * arguments.seconds))
        report["targets"] = [] if arguments.smoke else targets.compared(results)
        arguments.out.write_text(json.dumps(report, indent=1) + "\n")
    print(f"GPU: {report['machine']['gpu']}\n\n{targets.table(report['targets'], results)}")
    sys.exit(any(result["error"] for result in results.values()))


if __name__ == "__main__":
    main()
