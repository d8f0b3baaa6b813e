"""Draws the requests of each program, with and without kcache."""

import matplotlib.pyplot as plt

_SERIES = (("Stock", "#9db4cc"), ("KCACHE=auto", "#1f4e79"))


def draw(counts, path):
    """`counts` maps each program's title to its reads and watches, stock and then cached."""
    plt.rcParams.update({"svg.hashsalt": "programs", "svg.fonttype": "none", "font.size": 9})
    figure, panel = plt.subplots(figsize=(8, 1.1 + 0.5 * len(counts)), layout="constrained")
    for series, (label, colour) in enumerate(_SERIES):
        rows = [row - 0.2 + 0.4 * series for row in range(len(counts))]
        values = [pair[series] for pair in counts.values()]
        panel.bar_label(
            panel.barh(rows, values, 0.38, color=colour, label=label), fmt="{:,.0f}", padding=3
        )
    panel.set_yticks(range(len(counts)), list(counts))
    panel.invert_yaxis()
    panel.margins(x=0.1)
    panel.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    figure.suptitle("Reads and watches that reach the apiserver, from unmodified programs")
    figure.savefig(path, metadata={"Date": None})
    plt.close(figure)
