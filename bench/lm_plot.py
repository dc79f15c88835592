"""The README's plot, drawn beside a result file of `bench.lm`: `python -m bench.lm_plot RESULTS`."""

import json
import sys
from pathlib import Path

from bench.lm_report import BARE, LONG, OURS, machine

_TITLES = {
    "js_divergence": "JSD",
    "kl_divergence": "KL",
    "token_scores": "log-probability\nand entropy",
    "evidential_loss": "evidential loss\n(torch's is\ncross-entropy)",
}


def plot(results: dict, path: Path) -> None:
    """The first shape and dtype, at which every peer is run."""
    from matplotlib.figure import Figure

    timed = [x for x in results["records"] if "seconds" in x and x["name"] != LONG]
    shape, dtype = timed[0]["shape"], timed[0]["dtype"]
    chosen = [x for x in timed if (x["shape"], x["dtype"]) == (shape, dtype)]
    groups = {title: [x for x in chosen if x["op"] == op] for op, title in _TITLES.items()}
    bars, heights, top = [], [], 0.0
    figure = Figure(figsize=(9, 4.5), layout="constrained")
    time, memory = figure.subplots(1, 2, sharey=True)
    for title, group in groups.items():
        if group:
            place = {"xycoords": time.get_yaxis_transform(), "textcoords": "offset points", "va": "center"}
            time.annotate(title, (0, top + (len(group) - 1) / 2), (-190, 0), weight="bold", **place)
            bars += group
            heights += [top + index for index in range(len(group))]
            top += len(group) + 0.6

    colours = ["C1" if x["name"] == OURS else "0.65" for x in bars]
    for axes, field, unit, label in ((time, "seconds", 1, "seconds"), (memory, "peak_bytes", 1e9, "peak GB")):
        drawn = axes.barh(heights, [x[field] / unit for x in bars], color=colours)
        axes.bar_label(drawn, fmt="%.1f" if field == "seconds" else "%.2f", padding=3)
        axes.set(title=label, xticks=[])
        axes.margins(x=0.12, y=0.02)
        axes.tick_params(length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    time.set_yticks(heights, ["uqkernels" if x["name"] == OURS else x["name"] for x in bars])
    time.invert_yaxis()
    step = "Forward plus backward from hidden states: {:,} tokens, width {:,}, {:,} classes".format(*shape)
    figure.suptitle(f"{step}, {dtype}", size="large")
    bare = next(x["seconds"] for x in chosen if x["name"] == BARE)
    figure.supxlabel(f"{machine(results)} Three bare matmuls take {bare:.1f} s.", size="small", color="0.35")
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    source = Path(sys.argv[1])
    plot(json.loads(source.read_text()), source.with_suffix(".png"))
