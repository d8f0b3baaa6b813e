"""Draws the drain benchmark's table."""

import matplotlib.pyplot as plt
from matplotlib.ticker import EngFormatter, NullLocator

_PANELS = (("Requests", ""), ("Bytes to the client", "B"), ("Bytes sent by etcd", "B"))
_WINDOWS = (("Whole run", "#9db4cc"), ("Second half", "#1f4e79"))


def amount(value, unit):
    return EngFormatter(unit, places=1)(value) if unit else f"{value:,}"


def draw(results, title, path):
    """`results` maps each contender to its costs over the whole run and over the second half."""
    plt.rcParams.update({"svg.hashsalt": "drain", "svg.fonttype": "none", "font.size": 9})
    figure, panels = plt.subplots(1, 3, figsize=(10, 3.1), sharey=True, layout="constrained")
    for column, (panel, (heading, unit)) in enumerate(zip(panels, _PANELS, strict=True)):
        largest = max(whole[column] for whole, _ in results.values())
        for window, (label, colour) in enumerate(_WINDOWS):
            values = [costs[window][column] for costs in results.values()]
            rows = [row - 0.2 + 0.4 * window for row in range(len(values))]
            # A logarithmic axis has no zero.
            bars = panel.barh(rows, [max(v, 1) for v in values], 0.38, color=colour, label=label)
            panel.bar_label(bars, [amount(value, unit) for value in values], padding=3)
        panel.set(title=heading, xscale="log", xlim=(1, largest**1.32))
        panel.xaxis.set_major_formatter(EngFormatter(unit))
        panel.xaxis.set_minor_locator(NullLocator())
        panel.set_xticks([1000**power for power in range(4) if 1000**power < largest**1.32])
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(results)), list(results))
    panels[0].invert_yaxis()
    figure.legend(
        *panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False
    )
    figure.suptitle(f"{title} (logarithmic scales)")
    figure.savefig(path, metadata={"Date": None})
    plt.close(figure)
