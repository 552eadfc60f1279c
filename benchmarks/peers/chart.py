"""The chart in docs/performance.md."""

from pathlib import Path

from matplotlib.figure import Figure


def draw(results: dict[str, dict[str, float]], peers: tuple[str, ...], file: Path) -> None:
    """Plots, for each job, every library's time as a multiple of ours."""
    figure = Figure((9.5, 4.6), layout="constrained")
    axes = figure.subplots()
    for name, marker in (*zip(peers, "os^Dv"), ("limit", "|")):
        points = [(times[name] / times["us"], row) for row, times in enumerate(results.values()) if name in times]
        style = {"color": "gray", "s": 150} if name == "limit" else {"alpha": 0.85}
        axes.scatter(*zip(*points), marker=marker, label=name, zorder=3, **style)
    axes.axvline(1, color="black", label="us")
    axes.set(xscale="log", xlabel="time, as a multiple of ours: further right is slower")
    axes.set_yticks(range(len(results)), results)
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.invert_yaxis()
    axes.grid(color="0.9")
    figure.legend(loc="outside upper right", ncols=len(peers) + 2, frameon=False)
    figure.savefig(file, dpi=100)
