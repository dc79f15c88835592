"""The tables of `bench.lm`."""

from bench.tables import table

BARE, OURS, STORED, LONG = "bare matmuls", "`LinearLogits`", "on stored logits", "ten times the tokens"
MATMULS = {"evidential_loss": 3, "token_scores": 4, "js_divergence": 4, "kl_divergence": 4}
GPU_TARGET = 1.15  # times the bare matmuls that the op needs


def machine(results: dict) -> str:
    hardware = results["hardware"]
    return "Measured on {processor} with {threads} threads and torch {torch}.".format(**hardware)


def _column(record: dict) -> str:
    return f"{'×'.join(map(str, record['shape']))} {record['dtype']}"


def _megabytes(count: float) -> str:
    return f"{count / 1e6:,.0f} MB"


def _beyond_gradients(record: dict) -> float:
    """The weight's gradient counts once, in float32."""
    rows, width, classes = record["shape"]
    return (
        record["peak_bytes"] - rows * width * (4 if record["dtype"] == "float32" else 2) - 4 * classes * width
    )


def markdown(results: dict) -> str:
    records, on_gpu = results["records"], results["hardware"]["gpu"] is not None
    bare = {_column(x): x["seconds"] for x in records if x["name"] == BARE and "seconds" in x}
    cells: dict[tuple[str, str], dict[str, str]] = {}
    for x in records:
        if x["name"] in (BARE, LONG) or _column(x) not in bare:
            continue
        text = x.get("note", "")
        if "seconds" in x:
            ratio = x["seconds"] / x.get("bare_seconds", bare[_column(x)])
            misses = on_gpu and x["name"] == OURS and ratio > GPU_TARGET * MATMULS[x["op"]] / 3
            text = f"{f'**{ratio:.2f}**' if misses else f'{ratio:.2f}'}, {_megabytes(x['peak_bytes'])}"
        cells.setdefault((x["op"], x["name"]), {})[_column(x)] = text
    rows = [["three bare matmuls", "", *(f"{1e3 * seconds:,.0f} ms" for seconds in bare.values())]]
    for (op, name), found in cells.items():
        rows.append([f"`{op}`" if name == OURS else "", name, *(found.get(x, "not run") for x in bare)])
    caption = (
        "Each cell has the time over that of three bare matmuls, and the peak memory with the gradients."
    )
    if on_gpu:
        caption += f" A time in bold is over {GPU_TARGET} times that of the matmuls that the op needs."

    ours = {(x["op"], _column(x)): x for x in records if x["name"] in (OURS, LONG)}
    ops, columns = (list(dict.fromkeys(key[axis] for key in ours)) for axis in (0, 1))
    memory = [
        [f"`{op}`", *(_megabytes(_beyond_gradients(ours[op, x])) if (op, x) in ours else "" for x in columns)]
        for op in ops
    ]
    return "\n\n".join(
        [
            f"Shapes are tokens × width × classes. {caption}",
            table(["op", "by", *bare], rows),
            "Peak memory of `LinearLogits` beyond the hidden states' gradient and the weight's in float32. "
            "The last column has ten times the tokens of the first.",
            table(["op", *columns], memory),
        ]
    )
