"""Draw docs/launch.svg from the rows that `make bench` left in build/bench.jsonl. It needs matplotlib."""

import json
from pathlib import Path

import matplotlib.pyplot as plt

CHECKOUT = Path(__file__).resolve().parents[1]

panels = {}
for row in map(json.loads, (CHECKOUT / "build/bench.jsonl").read_text().splitlines()):
    if row["figure"].startswith("launch: "):
        where = f"Emulated guest with {row['libc']}" if row["emulated"] else "Native"
        title = f"{where}, as {'root' if row['root'] else 'a user'}"
        panels.setdefault(title, {})[row["figure"].removeprefix("launch: ")] = row["value"]

plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9}
heights = [len(ratios) for ratios in panels.values()]
size = (7, 0.22 * sum(heights) + 0.5 * len(heights))
figure, axes = plt.subplots(len(panels), sharex=True, squeeze=False, height_ratios=heights, figsize=size)
for [axis], (title, ratios) in zip(axes, panels.items(), strict=True):
    names = sorted(ratios, key=ratios.get, reverse=True)
    colours = ["#1f6feb" if name.startswith("Governor") else "#afb8c1" for name in names]
    axis.bar_label(axis.barh(names, [ratios[name] for name in names], color=colours), fmt="%.1f", padding=3)
    axis.set_title(title, loc="left", fontweight="bold")
    axis.spines[["top", "right"]].set_visible(False)
axis.set_xlabel("Time to run `true`, as a multiple of subprocess.run's")
figure.tight_layout()
figure.savefig(CHECKOUT / "docs/launch.svg", metadata={"Date": None, "Creator": None})
