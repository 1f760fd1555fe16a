"""The table and the chart, from results as the JSON file holds them."""

from pathlib import Path
from typing import Any

Results = dict[str, list[dict[str, Any]]]
CHARTED = ("wavenet-vocoder", "pytorch-generative", "llama.cpp", "transformers", "LlamaGen")


def figure(number: float) -> str:
    return f"{float(f'{number:.3g}'):,g}" if number < 1000 else f"{float(f'{number:.3g}'):,.0f}"


def speeds(results: Results) -> list[dict[str, Any]]:
    return [row for rows in results.values() for row in rows if "ratio" in row]


def speed_cells(row: dict[str, Any]) -> list[str]:
    ours, theirs = (1 / rate if row["unit"] == "s" else rate for rate in (row["ours"], row["settings"][row["best"]]))
    peer = f"{row['peer']} ({row['best']})" if row["best"] else row["peer"]
    target = f"{row['target']:g}x{', missed' * (row['ratio'] < row['target'])}" if row["target"] else ""
    return [row["work"], f"{figure(ours)} {row['unit']}", peer, figure(theirs), f"{figure(row['ratio'])}x", target]


def limit_cells(row: dict[str, Any]) -> list[str]:
    return [figure(row[name]) for name in ("megabytes", "bits", "rows", "threads", "products")]


def accuracy_cells(row: dict[str, Any]) -> list[str]:
    errors = (f"{row[name]:.1e}" for name in ("largest_gap", "largest_log_gap", "mean_kl"))
    return [row["model"], str(row["bits"]), f"{row['tokens']:,}", *errors]


def tables(results: Results) -> str:
    kinds = [
        ("Work | Ours | Against | Theirs | Speed ratio | Target", speed_cells, speeds(results)),
        ("Weights, MB | Bits | Rows | Threads | Multiply-adds, G/s", limit_cells, results.get("limits")),
        (
            "Model | Bits | Tokens | Largest gap in p | In log p | Mean KL, nats",
            accuracy_cells,
            results.get("accuracy"),
        ),
    ]
    found = []
    for header, cells, rows in kinds:
        if rows:
            lines = [header, " | ".join("---" for _ in header.split("|")), *(" | ".join(cells(row)) for row in rows)]
            found.append("\n".join(f"| {line} |" for line in lines))
    return "\n\n".join(found)


def chart(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    rows = [row for row in speeds(results) if row["peer"] in CHARTED and row["target"]][::-1]
    drawing = Figure(figsize=(9, 0.9 + 0.27 * len(rows)), layout="constrained")
    axes, places = drawing.subplots(), range(len(rows))
    axes.barh(places, [row["ratio"] - 1 for row in rows], left=1, height=0.65, color="#4c78a8")
    axes.scatter([row["target"] for row in rows], places, marker="|", s=150, color="black", label="target", zorder=3)
    for place, row in enumerate(rows):
        axes.text(1.08 * max(row["ratio"], row["target"]), place, f"{figure(row['ratio'])}x", va="center", fontsize=8)
    axes.set_yticks(places, [f"{row['work']}  vs  {row['peer']}" for row in rows], fontsize=8)
    axes.set(xscale="log", xlabel="Times as fast as the peer's best setting")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.margins(x=0.1, y=0.02)
    axes.legend(frameon=False, loc="lower right")
    drawing.savefig(path, dpi=110)
