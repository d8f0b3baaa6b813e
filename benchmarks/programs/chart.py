"""Draws the requests and the bytes of each program, with and without kcache."""

import matplotlib.pyplot as plt

_STOCK = "#b4bec9"
_COLOURS = {"KCACHE=auto": "#1f4e79", "kcache run": "#d9730d"}
# Each panel's title, and the divisor and format of its numbers.
_PANELS = (("Requests, with writes", 1, "{:,.0f}"), ("Megabytes of replies", 1e6, "{:,.2f}"))


def draw(figures, path):
    """`figures` maps each title to a mode, and to requests and bytes, stock and then cached."""
    plt.rcParams.update({"svg.hashsalt": "programs", "svg.fonttype": "none", "font.size": 9})
    modes = list(_COLOURS)
    rows = sorted(figures.items(), key=lambda row: (modes.index(row[1][0]), -row[1][1][0]))
    size = 9, 1.2 + 0.38 * len(rows)
    figure, panels = plt.subplots(1, 2, figsize=size, sharey=True, layout="constrained")
    for measure, (panel, (title, unit, form)) in enumerate(zip(panels, _PANELS, strict=True)):
        for place, (_, (mode, stock, cached)) in enumerate(rows):
            values = stock[measure] / unit, cached[measure] / unit
            colours = _STOCK, _COLOURS[mode]
            bars = panel.barh([place - 0.2, place + 0.2], values, 0.38, color=colours)
            panel.bar_label(bars, fmt=form, padding=3, fontsize=8)
        panel.set_title(title, loc="left", fontsize=10)
        panel.set_xticks([])
        panel.tick_params(length=0)
        panel.margins(x=0.14, y=0.01)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].set_yticks(range(len(rows)), [title for title, _ in rows])
    panels[0].invert_yaxis()
    legend = {"Stock": _STOCK} | _COLOURS
    patches = [plt.Rectangle((0, 0), 1, 1, color=colour) for colour in legend.values()]
    figure.legend(patches, legend, loc="outside lower center", ncols=3, frameon=False)
    figure.suptitle("The load that unmodified programs put on the apiserver")
    figure.savefig(path, metadata={"Date": None})
    plt.close(figure)
