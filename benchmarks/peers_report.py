"""The tables and the chart of the benchmark beside peers."""

import statistics

from benchmarks.report import duration, goals, mib, span, table, times

COSTS = ["CPU", "Memory held", "At peak", "Longest stall"]
NAMES = {"floor": "Floor: download and skip the JSON"}


def costs(run):
    return [
        duration(run["cpu"]),
        mib(run["held"]),
        mib(run.get("peak")),
        duration(run.get("stall")),
    ]


def verdicts(pods, holding, growth):
    ours, theirs = holding["kcache"], holding["client-go"]
    work, shares = f"Holding {pods:,} pods", ours["of_client_go"]
    cpu = f"{times(statistics.median(shares))} ({span(shares, times)})"
    yield f"{work}: CPU", "That of client-go", cpu, statistics.median(shares) <= 1
    less = theirs["held"] / ours["held"]
    yield f"{work}: memory", "14x less than client-go", times(less), less >= 14
    work, large = f"Holding {max(growth):,} pods", growth[max(growth)]
    yield f"{work}: memory", "160 MiB", mib(large["held"]), large["held"] <= 160
    yield f"{work}: longest stall", "50 ms", duration(large["stall"]), large["stall"] <= 0.05


def report(pods, holding, events, growth, mixed):
    by_cpu = sorted(holding.items(), key=lambda each: each[1]["cpu"])
    table(
        [f"Holding {pods:,} pods", *COSTS],
        [[NAMES.get(name, name), *costs(run)] for name, run in by_cpu],
    )
    relist = holding["kcache"]["relist"]["peak"] / holding["kcache"]["held"]
    print(f"\nA relist peaks at {times(relist)} what is held.")
    rate = events["kcache"]["rate"]
    print(f"{rate:,.0f} events a CPU second, {times(rate / events['stock'])} the stock Watch.")
    table(
        ["Pods", *COSTS, "One node's pods"],
        [[f"{size:,}", *costs(run), duration(run["read"])] for size, run in growth.items()],
    )
    held = ", ".join(map(mib, events["kcache"]["held"]))
    print(f"\nHeld after each quarter of {events['changes']:,} changes: {held}")
    table(
        ["Objects", "kcache CPU", "Stock CPU", "kcache memory", "Stock memory"],
        [
            [
                f"{runs['count']:,} {resource}",
                *(duration(runs[who]["cpu"]) for who in ("kcache", "stock")),
                *(mib(runs[who]["held"]) for who in ("kcache", "stock")),
            ]
            for resource, runs in mixed.items()
        ],
    )
    goals(verdicts(pods, holding, growth))


def draw(pods, holding, path):
    from matplotlib.figure import Figure

    names = sorted(holding.keys() - {"floor"}, key=lambda name: -holding[name]["cpu"])
    figure = Figure(figsize=(9, 2.9), layout="constrained")
    figure.suptitle(f"Holding {pods:,} pods (less is better)")
    panels = (("cpu", "CPU for the first sync", duration), ("held", "Memory held", mib))
    for axes, (key, title, text) in zip(figure.subplots(1, 2, sharey=True), panels, strict=True):
        values = [holding[name][key] for name in names]
        colours = ["#1f6feb" if name.startswith("kcache") else "#afb8c1" for name in names]
        # A bar that would dwarf all others is cut short, and hatched.
        longest = min(max(values), sorted(values)[-2] * 2)
        bars = axes.barh(names, [min(value, longest) for value in values], color=colours)
        for bar, value in zip(bars, values, strict=True):
            bar.set(hatch="//" if value > longest else "", edgecolor="white")
        axes.bar_label(bars, [*map(text, values)], padding=3)
        axes.set(title=title, xticks=[], xlim=(0, longest * 1.3))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path)
