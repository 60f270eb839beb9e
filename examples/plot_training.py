"""Draws the reports of train_on_cpu.py. It needs matplotlib.

python examples/plot_training.py tokentape-demo/training/seed-*.json > training.svg
"""

import json
import sys
from pathlib import Path

from matplotlib import pyplot

pyplot.rcParams["svg.fonttype"] = "none"
figure, panels = pyplot.subplots(1, 2, figsize=(9, 3), layout="constrained")
for panel, name in zip(panels, ("reward", "truncated"), strict=True):
    for report in (json.loads(Path(path).read_text()) for path in sys.argv[1:]):
        (line,) = panel.plot([step[name] for step in report["steps"]], label=f"seed {report['seed']}")
        held_out = [report["before"][name], report["after"][name]]
        panel.plot([0, len(report["steps"])], held_out, "o", color=line.get_color())
    panel.set(title=f"{name} (dots: held out)", xlabel="version", ylim=(0, 1))
panels[0].legend()
figure.savefig(sys.stdout.buffer, format="svg", metadata={"Date": None, "Creator": None})
