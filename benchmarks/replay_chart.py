"""Draw docs/packing.svg from the samples that `make bench` left in build/replay.json. It needs matplotlib."""

import json
from pathlib import Path

import matplotlib.pyplot as plt

CHECKOUT = Path(__file__).resolve().parents[1]
COLOURS = {"by ceilings": "#8c959f", "by reservations": "#1f6feb"}

replays = json.loads((CHECKOUT / "build/replay.json").read_text())
plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9}
figure, (agents, memory) = plt.subplots(2, sharex=True, figsize=(7, 4))
for way, colour in COLOURS.items():
    seconds, running, held, used_bytes = zip(*replays[way][::5], strict=True)
    agents.step(seconds, running, color=colour, label=f"admitted {way}")
    if any(held):
        agents.fill_between(seconds, held, step="pre", color="#d4a72c", label="of those, held")
    memory.plot(seconds, [size / 2**20 for size in used_bytes], color=colour, linewidth=1)
memory.axhline(1024, color="#cf222e", linestyle="--", linewidth=1, label="the pool's ceiling")
for axis, label in ((agents, "Agents running"), (memory, "Memory in use (MiB)")):
    axis.set_ylabel(label)
    axis.set_ylim(bottom=0)
    axis.legend(frameon=False, loc="center right")
    axis.spines[["top", "right"]].set_visible(False)
memory.set_xlabel("Seconds since 48 agents were submitted")
figure.tight_layout()
figure.savefig(CHECKOUT / "docs/packing.svg", metadata={"Date": None, "Creator": None})
