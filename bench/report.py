"""`python -m bench.report [FOLDER]`: draws a page from each results file there, or in docs/results."""

import argparse
from functools import partial
from pathlib import Path
from urllib.parse import quote

from bench import results, tables
from specops.cli.main import report_errors


def page(path):
    measured = results.load(path)
    try:
        hardware, torch, body = (
            *map(tables.plain, (measured["hardware"], measured["torch"])),
            tables.all_tables(measured),
        )
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is not a results file: {type(error).__name__}: {error}") from None
    plot = f"![Each main shape against its floor and its fastest rival]({quote(path.stem)}.png)\n\n" * (
        "ops" in measured
    )
    source = f"Drawn from [the results file]({quote(path.name)}) by `python -m bench.report`, with torch {torch}."
    method = " See the [method](../benchmarks.md)." * (path.resolve().parent == results.FOLDER)
    return f"# {hardware}\n\n{source}{method}\n\n{plot}{body.rstrip()}\n"


def plot(rows, path):
    from matplotlib.figure import Figure

    rows = [row for row in rows if row["allowance"]][::-1]
    figure = Figure(figsize=(11, 0.22 * len(rows) + 1), layout="constrained")
    floors, gains = figure.subplots(1, 2, sharey=True)
    names = [f"{row['op']}: {row['shape']}" for row in rows]
    panels = [
        (floors, "Our time over the floor (less is better)", [tables.floors(row) for row in rows]),
        (gains, "The fastest rival's time over ours", [min(tables.rivals(row).values(), default=1) for row in rows]),
    ]
    for axes, title, values in panels:
        axes.barh(names, [value - 1 for value in values], left=1)
        axes.set(xscale="log", ylim=(-1, len(rows)))
        axes.set_title(title, size=10)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.tick_params(which="both", labelsize=7)
        axes.grid(axis="x", alpha=0.3)
    floors.plot([row["allowance"] for row in rows], names, "k|", label="target")
    floors.legend(fontsize=8)
    figure.savefig(path, dpi=90)


def draw(path):
    path.with_suffix(".md").write_text(page(path), "utf-8")
    if rows := results.load(path).get("ops"):
        plot(rows.values(), path.with_suffix(".png"))
    print(path.with_suffix(".md"))


def main(given):
    """The exit status. A bad file is named, and the others are still drawn."""
    paths = [given] if given.is_file() else [path for path in given.glob("[!.]*.json") if path.name != "tuning.json"]
    if not paths:
        raise SystemExit(f"specops: {given} {'has no results file' if given.exists() else 'does not exist'}")
    return max(report_errors(partial(draw, path)) for path in sorted(paths))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=results.FOLDER)
    raise SystemExit(main(parser.parse_args().folder))
