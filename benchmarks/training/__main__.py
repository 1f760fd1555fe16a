"""Time training against its peers, print the table and write JSON. Nothing else should run meanwhile."""

import argparse
import json
import platform
from dataclasses import asdict
from pathlib import Path

import torch

from benchmarks.training import overhead, shakespeare, throughput

SUITES = {
    "shakespeare": shakespeare.rows,
    "llama": throughput.llama,
    "wavenet": throughput.wavenet,
    "pixelcnn": throughput.pixelcnn,
    "overhead": overhead.rows,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)}; by default all")
    parser.add_argument("--data-root", type=Path, help="where tinyshakespeare.txt is")
    parser.add_argument("--nanogpt", type=Path, help="a checkout, with its shakespeare_char data prepared")
    parser.add_argument("--pytorch-generative", type=Path, help="a checkout")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile, on both sides")
    parser.add_argument("--json", type=Path, default=Path("training.json"))
    arguments = parser.parse_args()
    results = []
    for name in arguments.suites or SUITES:
        try:
            for row in SUITES[name](arguments):
                results.append(asdict(row) | {"ratio": row.ratio})
                theirs = f"{row.peer} {row.settings[row.best]:,.4g} ({row.best})"
                print(f"{row.work}: {row.ours:,.4g} {row.unit}; {theirs}; {row.ratio:.2f}x, target {row.target}x")
                print(f"    {row.notes}", flush=True)
        except (FileNotFoundError, ImportError) as error:
            print(f"{name} skipped: {error}")
    machine = {"machine": platform.machine(), "threads": torch.get_num_threads(), "torch": torch.__version__}
    arguments.json.write_text(json.dumps(machine | {"device": str(throughput.DEVICE), "rows": results}, indent=2))


if __name__ == "__main__":
    main()
