"""The tables and the chart of the benchmark beside peers."""

COSTS = ["CPU", "Memory held", "At peak", "Longest stall"]
NAMES = {"floor": "Floor: download and skip the JSON"}


def table(header, rows):
    print()
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(row), "|")


def mib(value):
    return "" if value is None else f"{value:,.0f} MiB" if value >= 100 else f"{value:.1f} MiB"


def duration(seconds):
    if seconds is None:
        return ""
    unit, scale = ("s", 1) if seconds >= 0.3 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    value = seconds * scale
    return f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"


def costs(run):
    return [
        duration(run["cpu"]),
        mib(run["held"]),
        mib(run.get("peak")),
        duration(run.get("stall")),
    ]


def ratio(pair, measured="kcache"):
    times = pair["stock"] / pair[measured]
    return times, f"{times:.3g}x ({duration(pair[measured])} against {duration(pair['stock'])})"


def targets(holding, reads, events):
    """Rows of (measure, target, measured, whether it is met)."""
    ours, floor = holding["kcache"], holding["floor"]["cpu"]
    less = holding["kubernetes-asyncio, paged list"]["cpu"] / ours["cpu"]
    yield "First sync, CPU", "15x less than kubernetes-asyncio", f"{less:.1f}x", less >= 15
    above = ours["cpu"] / floor
    yield "First sync, CPU", "within 1.5x of the floor", f"{above:.2f}x", above <= 1.5
    shares = ours["of_client_go"]
    text = ", ".join(f"{share:.2f}x" for share in shares)
    yield "First sync, CPU", "below client-go in every round", text, max(shares) < 1
    yield "Memory held", "20 MiB", mib(ours["held"]), ours["held"] <= 20
    yield "Memory at peak", "60 MiB", mib(ours["peak"]), ours["peak"] <= 60
    again = ours["relist"]["peak"] / ours["held"]
    yield "Peak of a relist", "2x what is held", f"{again:.2f}x", again <= 2
    for name, measure, target in (
        ("list", "List one node's pods, read name and phase", 75),
        ("get", "Get a pod, read name, phase and image", 100),
        ("to_dict", "`to_dict()` of one node's pods", 1),
    ):
        times, text = ratio(reads[name])
        yield measure, f"{target}x the stock client's speed", text, times >= target
    yield from official_targets(holding, reads["official"])
    rates = events["kcache"]["rate"], events["stock"]
    text = f"{rates[0] / rates[1]:.1f}x ({rates[0]:,.0f} against {rates[1]:,.0f})"
    yield "Watch events per CPU second", "10x the stock `Watch`", text, rates[0] >= 10 * rates[1]
    stall = max(ours["stall"], ours["relist"]["stall"])
    yield "Longest stall in sync or relist", "50 ms", duration(stall), stall <= 0.05


def official_targets(holding, reads):
    ours, theirs = (
        holding[name]["held"] for name in ("kcache, on kubernetes", "kubernetes SharedInformer")
    )
    text = f"{theirs / ours:.3g}x ({mib(ours)} against {mib(theirs)})"
    yield "`kubernetes`: memory held", "20x less than `SharedInformer`", text, theirs >= 20 * ours
    for name, measure, target in (
        ("get", "get a pod, read name and phase", 25),
        ("threads", "the same from 16 threads", 25),
        ("image", "get a pod, read name, phase and image", 25),
        ("list", "list one node's pods, read name and phase", 50),
    ):
        times, text = ratio(reads[name])
        yield (
            f"`kubernetes`: {measure}",
            f"{target}x the stock client's speed",
            text,
            times >= target,
        )


def report_holding(pods, holding):
    by_cpu = sorted(holding.items(), key=lambda each: each[1]["cpu"])
    table(
        [f"Holding {pods:,} pods", *COSTS],
        [[NAMES.get(name, name), *costs(run)] for name, run in by_cpu],
    )


def report(pods, holding, reads, events, growth, mixed):
    report_holding(pods, holding)
    table(
        ["Measure", "Target", "Measured", ""],
        [[*row, "met" if met else "**missed**"] for *row, met in targets(holding, reads, events)],
    )
    print("\nThe list with no cache, for the models alone:", ratio(reads["list"], "uncached")[1])
    print("The list, reading a label and an image:", ratio(reads["deep_list"])[1])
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
