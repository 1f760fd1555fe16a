"""Time `model.sample` against its peers, print the table and write it as JSON."""

import json
import platform
import sys
from argparse import ArgumentParser
from contextlib import suppress
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

import llvmlite.binding
import torch

from benchmarks.sampling import accuracy, audio, images, interrupt, launch, limits, report, text
from benchmarks.sampling.measure import CORES, Row

GROUPS = {
    group.__name__: group
    for group in (
        audio.wavenet,
        images.pixelcnn,
        images.generative,
        text.llama_10m,
        text.llama_124m,
        text.gpt2,
        text.transformers_10m,
        text.transformers_124m,
        images.llamagen,
        text.neighbour,
        launch.launch,
        interrupt.interrupt,
        limits.limits,
        accuracy.accuracy,
    )
}
PACKAGES = ("torch", "numba", "transformers", "llama-cpp-python", "wavenet-vocoder")


def machine() -> dict[str, Any]:
    found = {"cpu": llvmlite.binding.get_host_cpu_name(), "cores": CORES, "python": platform.python_version()}
    for name in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def record(row: Row | accuracy.Accuracy | limits.Limit) -> dict[str, Any]:
    return asdict(row) | ({"best": row.best, "ratio": row.ratio} if isinstance(row, Row) else {})


def main() -> None:
    parser = ArgumentParser("python -m benchmarks.sampling", description=__doc__)
    parser.add_argument("--only", nargs="*", choices=GROUPS, default=list(GROUPS), help="measure these groups again")
    parser.add_argument("--out", type=Path, default=Path(__file__).with_name("results.json"))
    parser.add_argument("--chart", type=Path, help="draw the ratios in this image file")
    parser.add_argument("--runs", type=Path, help=f"a folder of default runs, named {', '.join(launch.DEFAULT_RUNS)}")
    parser.add_argument("--pytorch-generative", type=Path, help="a checkout of EugenHotaj/pytorch-generative")
    parser.add_argument("--llamagen", type=Path, help="a checkout of FoundationVision/LlamaGen")
    arguments = parser.parse_args()

    saved = json.loads(arguments.out.read_text()) if arguments.out.exists() else {}
    results = saved["results"] if saved.get("machine") == machine() else {}  # never mix two machines' figures
    measured = {}
    for name in arguments.only:
        print(f"Measuring {name}", file=sys.stderr)
        torch.manual_seed(0)
        try:
            results[name] = measured[name] = [record(row) for row in GROUPS[name](arguments)]
        except (ModuleNotFoundError, FileNotFoundError) as missing:
            print(f"Skipped {name}: {missing}", file=sys.stderr)
        results = {group: results[group] for group in GROUPS if group in results}
        arguments.out.write_text(json.dumps({"machine": machine(), "results": results}, indent=1) + "\n")
    print(report.tables(measured if arguments.only else results))
    if arguments.chart:
        report.chart(results, arguments.chart)


if __name__ == "__main__":
    main()
