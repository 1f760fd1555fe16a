"""The targets, and the table of how the figures stand against them."""

from typing import Any

# Our figure, what it is divided by, and the least ratio. A peer counts at its fastest setting.
TARGETS: list[tuple[str, str | float, float]] = [
    ("WaveNet, 1 stream, fused", 16_000, 1),
    ("WaveNet, 1 stream, fused", "wavenet-vocoder", 100),
    ("WaveNet, each of 1,024 streams, fused", 16_000, 1),
    ("PixelCNN, 64 images, fused", "pytorch-generative", 100),
    ("Transformer 10M, batch 1, fused", "gpt-fast 10M, batch 1", 2),
    ("Transformer 10M, batch 1, fused", "transformers 10M", 2),
    ("Transformer 124M, batch 1, fused", "gpt-fast 124M, batch 1", 2),
    ("Transformer 124M, batch 1, fused", "transformers 124M", 2),
    ("Transformer 124M, batch 64, fused", "gpt-fast 124M, batch 64", 1.3),
    ("VQ Transformer, 8 guided images, fused", "LlamaGen", 6),
]
SECONDS = {"compiling": 15, "compiled on disk": 2}  # the most that a first call may take


def compared(results: dict[str, Any]) -> list[dict[str, Any]]:
    figures = {name: value for result in results.values() for name, value in result["figures"].items()}
    rows = []
    for work, against, target in TARGETS:
        settings = [value for name, value in figures.items() if name.split(":")[0] == against]
        ours, theirs = figures.get(work), max(settings, default=None) if isinstance(against, str) else against
        ratio = ours / theirs if ours and theirs else None
        peer = against if isinstance(against, str) else "real time"
        met = ratio and ratio >= target
        rows.append({"work": work, "ours": ours, "peer": peer, "theirs": theirs, "ratio": ratio})
        rows[-1] |= {"target": f"{target:g}x", "met": met}
    for work, seconds in figures.items():
        if limit := SECONDS.get(work.rpartition(", ")[2]):
            rows.append({"work": work, "ours": seconds, "target": f"under {limit} s", "met": seconds < limit})
    return rows


def cell(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int | float):
        return f"{value:,.0f}" if value >= 1000 else f"{value:.3g}"
    return value or "-"


def table(rows: list[dict[str, Any]], results: dict[str, Any]) -> str:
    columns = ("work", "ours", "peer", "theirs", "ratio", "target", "met")
    lines = [[name.capitalize() for name in columns], ["---"] * len(columns)]
    lines += [[cell(row.get(name)) for name in columns] for row in rows]
    notes = []
    for name, result in results.items():
        notes += [f"{name}: {key}: {cell(value)}" for key, value in result["figures"].items()]
        notes += [f"{name} FAILED: {result['error'].splitlines()[-1]}"] if result["error"] else []
    return "\n".join([*(f"| {' | '.join(line)} |" for line in lines), "", *notes])
