"""Turns a result file of bench.run into Markdown tables and a plot: `python -m bench.report --help`."""

import argparse
import json
from functools import partial
from pathlib import Path
from statistics import geometric_mean

from bench.tables import fill_section, table


def speedup(record: dict, backend: str) -> float:
    """Against the faster of the eager and the compiled textbook formula."""
    seconds = record["seconds"]
    return min(seconds["eager"], seconds["compiled"]) / seconds[backend]


def copy_share(record: dict, backend: str) -> float:
    """The bytes that the op must move a second, over the bytes that a copy moves."""
    seconds = record["seconds"]
    return (record["least_traffic_bytes"] / seconds[backend]) / (record["copied_bytes"] / seconds["copy"])


def _shape(record: dict) -> str:
    return "×".join(map(str, record["shape"]))


def _milliseconds(record: dict, name: str) -> str:
    if name not in record["seconds"]:
        return ""
    value = 1e3 * record["seconds"][name]
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}".removesuffix(".")


def _summary(records: list[dict], backend: str) -> str:
    rows = []
    for op, dtype in dict.fromkeys((r["op"], r["dtype"]) for r in records):
        cells = []
        for name, small in (("training", False), ("training", True), ("forward", False), ("forward", True)):
            key = (op, dtype, name, small)
            found = [
                speedup(r, backend) for r in records if (r["op"], r["dtype"], r["pass"], r["small"]) == key
            ]
            cells.append(f"{geometric_mean(found):.1f}×" if found else "")
        rows.append([f"`{op}`", dtype, *cells])
    return table(
        ["op", "dtype", "training, large", "training, small", "forward, large", "forward, small"], rows
    )


def _details(records: list[dict], backend: str) -> str:
    others = ["eager", "compiled", *(["liger"] if any("liger" in r["seconds"] for r in records) else [])]
    timed = [backend, *others, "cross_entropy", "copy"]
    header = ["op", "shape", "input", *(f"{name} ms" for name in timed), "speed-up", "of copy bandwidth"]
    rows = [
        [
            f"`{r['op']}`",
            _shape(r),
            r["variation"] or r["dtype"],
            *(_milliseconds(r, name) for name in timed),
            f"{speedup(r, backend):.1f}×",
            "" if r["small"] else f"{copy_share(r, backend):.0%}",
            " / ".join(f"{r['peak_bytes'][name] / 1e6:.2f}" for name in (backend, "eager", "compiled")),
        ]
        for r in records
    ]
    return table([*header, f"peak MB: {backend} / eager / compiled"], rows)


def _machine(records: list[dict]) -> str:
    def ratio(chosen: list[dict], name: str) -> str:
        found = [r["seconds"][name] / r["seconds"]["usual"] for r in chosen if name in r["seconds"]]
        spread = f" ({min(found):.2f} to {max(found):.2f})" if len(found) > 1 else ""
        return f"{geometric_mean(found):.2f}{spread}" if found else ""

    titles = {"bfloat16": "bfloat16", "avx2": "AVX2", "one_thread": "one thread"}
    titles = {name: title for name, title in titles.items() if ratio(records, name)}
    rows = []
    for op in dict.fromkeys(r["op"] for r in records):
        large, wide = ([r for r in records if (r["op"], r["wide"]) == (op, flag)] for flag in (False, True))
        cells = [ratio(large, name) for name in titles]
        rows.append([f"`{op}`", *cells, ratio(wide, "one_thread")])
    return table(["op", *titles.values(), "one thread, a single row"], rows)


def _growth(records: list[dict]) -> str:
    rows = [[f"`{g['op']}`", _shape(g), f"{g['rows']:.1f}×", f"{g['classes']:.1f}×"] for g in records]
    return table(["op", "from", "10× the rows", "10× the classes"], rows)


def _against(record: dict, baseline: str) -> list[str]:
    seconds = record["seconds"]
    times = [_milliseconds(record, name) for name in ("uqkernels", baseline)]
    return [*times, f"{seconds[baseline] / seconds['uqkernels']:.1f}×"]


def _peers(records: list[dict]) -> str:
    rows = [[r["call"], _shape(r), *_against(r, "peer")] for r in sorted(records, key=lambda r: r["call"])]
    return table(["call", "shape", "uqkernels ms", "peer ms", "speed-up"], rows)


def _steps(records: list[dict]) -> str:
    rows = [[r["step"], *_against(r, "textbook"), _milliseconds(r, "plain")] for r in records]
    return table(["step", "uqkernels ms", "textbook ms", "speed-up", "plain ms"], rows)


def markdown(results: dict) -> str:
    hardware = ", ".join(f"{key} {value}" for key, value in results["hardware"].items() if value)
    records, backends = results["records"], results["backends"]
    sections = [
        (f"Speed-up of the `{name}` backend", records, partial(_summary, backend=name)) for name in backends
    ]
    sections += [
        ("Whole training steps", results.get("steps"), _steps),
        ("Against peers", results.get("peers"), _peers),
        (
            "Time over that of float32 with the best instruction set and all threads",
            results.get("machine"),
            _machine,
        ),
    ]
    for name in backends:
        details = partial(_details, backend=name)
        sections += [
            (f"Forward plus backward, `{name}`", [r for r in records if r["pass"] == "training"], details),
            (f"Other layouts and dtypes, `{name}`", results.get("variations"), details),
            (f"Forward, `{name}`", [r for r in records if r["pass"] == "forward"], details),
        ]
    sections.append(("Growth of the time", results.get("growth"), _growth))
    tables = [f"### {title}\n\n{tabulate(chosen)}" for title, chosen, tabulate in sections if chosen]
    return "\n\n".join([f"Measured on: {hardware}.", *tables])


def plot(results: dict, path: Path) -> None:
    from matplotlib.figure import Figure

    records = [record for record in results["records"] if record["pass"] == "training"]
    ops, hardware = list(dict.fromkeys(record["op"] for record in records)), results["hardware"]
    figure = Figure(figsize=(8, 1.4 + 0.36 * len(ops)), layout="constrained")
    axes = figure.subplots()
    for colour, backend in enumerate(results["backends"]):
        for small, marker, label in ((False, "o", "large shapes"), (True, "x", "small shape")):
            if chosen := [record for record in records if record["small"] == small]:
                x, y = [speedup(r, backend) for r in chosen], [ops.index(r["op"]) for r in chosen]
                axes.scatter(x, y, marker=marker, color=f"C{colour}", alpha=0.8, label=f"{backend}, {label}")
    axes.axvline(1, color="grey")
    axes.set_xscale("log")
    axes.set_xticks([1, 2, 5, 10, 20, 50], [f"{n}×" for n in (1, 2, 5, 10, 20, 50)])
    axes.set_yticks(range(len(ops)), ops)
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    axes.set_xlabel("speed-up over the faster of eager and torch.compile")
    figure.suptitle(f"Forward plus backward on {hardware['gpu'] or hardware['processor']}")
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=110)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the plot is written beside it")
    parser.add_argument("--page", type=Path, help="a Markdown file whose marked section to replace")
    options = parser.parse_args(arguments)
    results = json.loads(options.results.read_text())
    plot(results, options.results.with_suffix(".png"))
    if options.page:
        fill_section(options.page, options.results.stem, markdown(results))
    else:
        print(markdown(results))


if __name__ == "__main__":
    main()
