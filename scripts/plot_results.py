"""Draws docs/results.svg from the first table of docs/benchmarks.md."""

from itertools import islice
from pathlib import Path

import matplotlib.pyplot as plt

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
COLORS = ["#b8bec6", "#7d8794", "#0b7a5a"]
PANEL_COUNT = 3


def read_headline_table() -> list[list[str]]:
    lines = (DOCS_DIRECTORY / "benchmarks.md").read_text().splitlines()
    rows = (line.strip("| ").split(" | ") for line in lines if line.startswith("| "))
    return list(islice(rows, 1 + PANEL_COUNT))


def main() -> None:
    (_, _, *methods), *rows = read_headline_table()
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "perishable", "font.size": 10})
    figure, panels = plt.subplots(1, PANEL_COUNT, figsize=(9, 1.9), sharey=True, layout="constrained")
    for axes, (title, direction, *cells) in zip(panels, rows, strict=True):
        data_set, outcome = title.split(": ")
        percentages = [float(cell.removesuffix("%")) for cell in cells]
        axes.bar_label(axes.barh(methods, percentages, color=COLORS), cells, padding=3)
        axes.set_title(f"{data_set}\ntop hit {outcome} ({direction} is better)", loc="left", fontsize=10)
        axes.set(xticks=[], xlim=(0, 1.25 * max(percentages)))
        axes.tick_params(left=False)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.savefig(DOCS_DIRECTORY / "results.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
