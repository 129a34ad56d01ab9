"""Results as Markdown."""

import math
import re
import statistics

from bench.rates import Rates, Work
from bench.results import MACHINE, ONE_THREAD, OURS


def figure(value):
    """Three significant digits, with no exponent."""
    return f"{float(f'{value:.3g}'):,f}".rstrip("0").rstrip(".")


def plain(text):
    """Results come from other people's machines: their text makes no link, tag or new line."""
    return re.sub(r"[\\|<\[]", r"\\\g<0>", " ".join(text.split()))


def table(heading, columns, rows):
    lines = [columns, ["---"] * len(columns), *rows]
    text = "".join("| " + " | ".join(map(plain, line)) + " |\n" for line in lines)
    return f"{heading}\n\n{text}\n" if rows else ""


def floors(row):
    """Our time in floors, after an empty call."""
    return max(row["seconds"][OURS] - row["rates"]["empty_call"], 0) / row["floor"]


def rivals(row):
    """Each one's time as a multiple of ours, the fastest first."""
    others = {name: seconds for name, seconds in row["seconds"].items() if name not in (OURS, ONE_THREAD)}
    return {name: others[name] / row["seconds"][OURS] for name in sorted(others, key=others.get)}


def _marked(value, missed):
    return f"**{figure(value)}**" if missed else figure(value)


def _megabytes(count):
    return f"{count / 2**20:,.1f}"


def _main_row(row):
    seconds, (name, gain) = row["seconds"], next(iter(rivals(row).items()), ("none", None))
    scaling = seconds.get(ONE_THREAD, 0) / seconds[OURS]
    return [
        f"`{row['op']}`", row["shape"], _marked(floors(row), floors(row) > row["allowance"]), row["bound"],
        _marked(scaling, row["bound"] == "arithmetic" and scaling < 1.7) if scaling else "",
        name, _marked(gain, gain < 1) if gain else "",
    ]  # fmt: skip


def _full_row(row):
    others = [f"{name}: {figure(gain)}x, {_megabytes(row['bytes'][name])}" for name, gain in rivals(row).items()]
    return [
        row["shape"], figure(row["seconds"][OURS] * 1e6), figure(row["floor"] * 1e6), _megabytes(row["bytes"][OURS]),
        "; ".join(others + [f"{name}: absent" for name in row["absent"]]),
    ]  # fmt: skip


def op_tables(rows):
    def typical(rate, unit):
        return figure(statistics.median(row["rates"][rate] for row in rows) * unit)

    text = table(
        "## The machine\n\nMedians of the rates that were measured beside each row.",
        ["Read, GB/s", "Copied, GB/s", "Updated in place, GB/s", "GFLOP/s", "An empty call, µs"],
        [[*(typical(rate, 1e-9) for rate in ("read", "copied", "updated", "flops")), typical("empty_call", 1e6)]],
    )
    text += table(
        "## The main shapes\n\nFigures in bold miss their target.",
        ["Op", "Shape", "Floors", "Limit", "Gain from threads", "Fastest rival", "Its time over ours"],
        [_main_row(row) for row in rows if row["allowance"]],
    )
    for op in dict.fromkeys(row["op"] for row in rows):
        columns = ["Shape", "µs", "Floor, µs", "Peak MiB", "Rivals: their time over ours, and their peak MiB"]
        text += table(f"## {op}", columns, [_full_row(row) for row in rows if row["op"] == op])
    return text


def call_table(rows):
    cells = []
    for row in rows:
        calls = row["seconds"][OURS] / row["rates"]["empty_call"]
        cells.append([f"`{row['op']}`", figure(row["seconds"][OURS] * 1e6), _marked(calls, calls > 3)])
    return table("## Calls on tiny inputs", ["Op", "µs", "Empty calls"], cells)


def option_table(rows):
    heading = "## The options of verify\n\nThe time for each emitted token, over that of plain sampling."
    cells = [[row["options"], figure(1 / rivals(row)["plain"])] for row in rows if rivals(row)]
    return table(heading, ["Options", "Cost"], cells)


def decoding_tables(runs):
    text = ""
    for run in runs:
        cells = []
        for way, tasks in run["ways"].items():
            tokens, steps, seconds = map(sum, zip(*tasks.values(), strict=True))
            rates = [count and count / time for count, _, time in (*tasks.values(), (tokens, steps, seconds))]
            cells.append([way, *(f"{rate:.1f}" for rate in rates), f"{tokens / max(steps, 1):.2f}"])
        columns = ["Tokens a second", *next(iter(run["ways"].values())), "all", "Tokens a pass"]
        cells += [[f"{way}: absent", *[""] * (len(columns) - 1)] for way in run["absent"]]
        text += table(f"## {plain(run['title'])}\n\n{plain(run['note'])}", columns, cells)
        ratios = [[what, *map(_with_interval, tasks.values())] for what, tasks in run.get("ratios", {}).items()]
        text += table("Ratios of those rates, with their 95% intervals:", ["Ratio", *columns[1:-1]], ratios)
    return text


def _with_interval(value):
    return {0: "", 1: "{:.2f}", 3: "{:.2f} ({:.2f} to {:.2f})"}[len(value)].format(*value)


def _verdict(row):
    is_met = [row.get("least", -math.inf) <= each <= row.get("most", math.inf) for each in row["value"]]
    if not is_met:
        return "not measured"
    return ("met" if is_met[0] else "**missed**") + ", within the noise" * (len(set(is_met)) > 1)


def target_tables(rows):
    text = ""
    for model in dict.fromkeys(row["model"] for row in rows):
        cells = [
            [
                row["what"], f"at least {row['least']}" if "least" in row else f"at most {row['most']}",
                _with_interval(row["value"]), _verdict(row), row.get("note", ""),
            ]
            for row in rows
            if row["model"] == model
        ]  # fmt: skip
        columns = ["Ratio", "Target", "Measured (95% interval)", "Verdict", "Notes"]
        text += table(f"## Targets: {plain(model)}", columns, cells)
    return text


def _microseconds(entry, mode):
    return figure(entry[mode] * 1e6) if mode in entry else ""


def _short_row(row, rates):
    others = {name: entry for name, entry in row["contenders"].items() if entry["state"] == "timed"}
    ours, floor, target = others.pop(OURS), None, row["target"].get("seconds")
    if rates and "work" in ours:
        floor, bound = rates.floor(Work(**ours["work"]))
        if "share" in row["target"] and bound == "memory":
            target = floor / row["target"]["share"]
    mode = "graph" if "graph" in ours else "eager"
    older = [f"{name}: {_microseconds(others.pop(name), mode)} µs" for name in list(others) if name.startswith(OURS)]
    cells = [
        f"`{row['op']}`", row["shape"], _microseconds(ours, "graph"), _microseconds(ours, "eager"),
        figure(floor * 1e6) if floor else "", _marked(target * 1e6, ours[mode] > target) if target else "",
    ]  # fmt: skip
    for way in ("graph", "eager"):  # a rival that cannot be captured is still timed against our graph
        times = {name: entry.get(way, entry.get("eager")) for name, entry in others.items()}
        name = min(filter(times.get, times), key=times.get, default=None) if way in ours else None
        cells.append(f"{_marked(times[name] / ours[way], times[name] < ours[way])}x {name}" if name else "")
    return [*cells, "; ".join(filter(None, [ours.get("note"), *older]))]


def short_run_tables(rows):
    timed = [row for row in rows if row["contenders"][OURS]["state"] == "timed"]
    machine = next((row["contenders"][OURS] for row in timed if row["op"] == MACHINE), {})
    rates = Rates(**machine["rates"]) if machine else None
    heading = "## The short run\n\nEach was checked, then timed. A shape of 8 x 64 is 8 trees of 64 nodes."
    heading += " Bold is a missed target, or a faster rival. A target that is a share of bandwidth follows the floor."
    if rates:
        read, flops = figure(rates.read / 1e9), figure(rates.flops / 1e12)
        heading += f" A floor is the least time at {read} GB/s read, and {flops} TFLOP/s."
    entries = [(row, name, entry) for row in rows for name, entry in row["contenders"].items()]
    left = sum(entry["state"] in ("not reached", "checked") for *_, entry in entries)
    remarks = plain(machine.get("note", "")), f"The run ended with {left} of its timings still to do." * bool(left)
    heading = "\n\n".join(filter(None, [heading, *remarks]))
    columns = [
        "Op",
        "Shape",
        "Graph, µs",
        "Eager, µs",
        "Floor, µs",
        "Target, µs",
        "Best rival / ours, in a graph",
        "The same, eagerly",
        "Notes",
    ]
    failed = [[f"`{row['op']}`", row["shape"], name, entry["why"]] for row, name, entry in entries if "why" in entry]
    measured = [_short_row(row, rates) for row in timed if row["op"] != MACHINE]
    return table("## Not timed", ["Op", "Shape", "Contender", "Why"], failed) + table(heading, columns, measured)


def all_tables(results):
    makers = {"short run": short_run_tables, "figures": target_tables, "decoding": decoding_tables}
    makers |= {"ops": op_tables, "calls": call_table, "options": option_table}
    return "".join(make(list(results[section].values())) for section, make in makers.items() if results.get(section))
