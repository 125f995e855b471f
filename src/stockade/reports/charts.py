"""Charts, as SVG that a page can embed."""

import base64
import io
import math
import warnings
from typing import Any

import torch
lazy from matplotlib import rc_context
lazy from matplotlib.figure import Figure
lazy from sklearn.manifold import TSNE

from stockade.core.numbers import format_eps
from stockade.core.text import printable

_COLOURS = ("#1f5fa8", "#b3402a")


def data_uri(kind: str, content: io.BytesIO) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content.getvalue()).decode()}"


def _axes(across: str, up: str) -> Any:
    axes = Figure(figsize=(7.5, 3.2), layout="constrained").subplots()
    axes.set(xlabel=across, ylabel=up)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="#e3e6ea")
    return axes


def _svg(axes: Any) -> str:
    content = io.BytesIO()
    for legend in axes.figure.legends:
        for text in legend.get_texts():
            text.set(text=printable(text.get_text()), parse_math=False)
    # The browser draws the text, since Matplotlib's own font lacks many scripts.
    with rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        axes.figure.savefig(content, format="svg", metadata={"Date": None, "Creator": None})
    return data_uri("svg+xml", content)


def accuracy_chart(reports: dict[str, Any]) -> str:
    """Accuracy against budget, with its interval; without a budget, against the distances found."""
    axes = _axes("", "Accuracy (%)")
    for colour, (name, report) in zip(_COLOURS, reports.items(), strict=False):
        tally = report.tally
        axes.set(xlabel=f"Size of the change ({type(tally.threats[0]).__name__})", ylim=(0, 100))
        if report.eps is None:
            sizes = [0, *tally.distances[tally.broken_positions].sort().values.tolist()]
            left = [100 * (report.clean_correct - broken) / report.images for broken in range(len(sizes))]
            axes.step(sizes, left, where="post", color=colour, label=name)
            continue
        points = {0.0: (report.clean_accuracy, *report.clean_interval)}
        points |= {point["eps"]: (point["robust_accuracy"], *point["robust_interval"]) for point in report.curve}
        rate, low, high = (100 * torch.tensor(list(points.values()))).T.tolist()
        axes.plot(list(points), rate, "o-", color=colour, label=name, clip_on=False)
        axes.fill_between(list(points), low, high, color=colour, alpha=0.15, linewidth=0)
        if len(points) <= 10:
            axes.set_xticks(list(points), [format_eps(eps) for eps in points])
    if len(reports) > 1:
        axes.legend(frameon=False)
    return _svg(axes)


def radius_chart(radii: list[float | None], name: str) -> str:
    axes, sizes = _axes(name, "Proved right (%)"), sorted(size for size in radii if size is not None)
    left = [100 * (len(sizes) - passed) / len(radii) for passed in range(len(sizes) + 1)]
    axes.step([0, *sizes], left, where="post", color=_COLOURS[0])
    axes.set(xlim=(0, None), ylim=(0, 100))
    return _svg(axes)


def roc_chart(attacks: list[dict[str, Any]]) -> str:
    axes = _axes("Clean images rejected (%)", "Attacks caught (%)")
    for row in attacks:
        style = "--" if row["fitted_on"] else "-"
        axes.plot(*(100 * torch.tensor(row["roc"])).tolist(), style, label=row["attack"], clip_on=False)
    axes.set(xlim=(0, 100), ylim=(0, 100))
    axes.figure.legend(frameon=False, loc="outside right center")
    return _svg(axes)


def training_chart(epochs: list[dict[str, float]]) -> str:
    axes = _axes("Epoch", "Training loss")
    _plot(axes, epochs, "loss", 1, color=_COLOURS[0])
    return _svg(axes)


def validation_chart(epochs: list[dict[str, float]], kept: int) -> str:
    axes = _axes("Epoch", "Held-out accuracy (%)")
    _plot(axes, epochs, "clean_accuracy", 100, color=_COLOURS[0], label="No attack")
    _plot(axes, epochs, "robust_accuracy", 100, color=_COLOURS[1], label="Under a short attack (PGD)")
    axes.axvline(kept, color="#59636e", linestyle=":", label="Kept")
    axes.set(ylim=(0, 100))
    axes.figure.legend(frameon=False, loc="outside upper center", ncols=3)
    return _svg(axes)


def _plot(axes: Any, epochs: list[dict[str, float]], key: str, scale: float, **style: str) -> None:
    if points := [(epoch["epoch"], scale * epoch[key]) for epoch in epochs if key in epoch]:
        axes.plot(*zip(*points, strict=True), "o-", markersize=3, clip_on=False, **style)
    axes.xaxis.get_major_locator().set_params(integer=True)


def comparison_chart(rows: list[dict[str, Any]]) -> str:
    """A line for each method, the most robust first: its accuracies, and beside them its cost."""
    rows = sorted((row for row in rows if row["images"]), key=lambda row: row["robust_accuracy"])
    figure, places = Figure(figsize=(7.5, 1.3 + 0.24 * len(rows)), layout="constrained"), range(len(rows))
    accuracy, cost = figure.subplots(1, 2, sharey=True, width_ratios=(3, 1))
    accuracy.hlines(places, *(100 * torch.tensor([row["robust_interval"] for row in rows])).T, color=_COLOURS[1])
    marks = (
        ("robust", "Audited", "o", _COLOURS[1]),
        ("pgd", "PGD-20", "x", "#59636e"),
        ("clean", "Clean", "o", _COLOURS[0]),
    )
    for kind, label, mark, colour in marks:
        accuracy.plot(
            [100 * row[f"{kind}_accuracy"] for row in rows], places, mark, color=colour, label=label, clip_on=False
        )
    accuracy.set_yticks(places, [printable(row["name"])[:40] for row in rows], parse_math=False)
    accuracy.set(xlabel="Accuracy (%)", xlim=(0, 100), ylim=(-0.7, len(rows) - 0.3))
    cost.barh(places, [row["seconds"] for row in rows], color="#b9d0ea")
    cost.set(xlabel="Seconds of training")
    for axes in (accuracy, cost):
        axes.spines[["top", "right"]].set_visible(False)
    accuracy.grid(color="#e3e6ea")
    figure.legend(frameon=False, loc="outside upper center", ncols=3)
    return _svg(accuracy)


def leak_chart(report: Any) -> str:
    axes, least = _axes("Others accused (false-positive rate)", "Members found"), 1 / report.others
    axes.plot(*report.roc, color=_COLOURS[1], label="This test")
    rates = torch.logspace(math.log10(least), 0, 100, dtype=torch.float64)
    axes.plot(rates, rates, ":", color="#59636e", label="Chance")
    if report.claimed_epsilon is not None:
        most = (math.exp(min(report.claimed_epsilon, 50)) * rates + report.delta).clamp(max=1)
        axes.plot(rates, most, "--", color=_COLOURS[0], label="The most that epsilon allows")
    axes.set(xscale="log", yscale="log", xlim=(least, 1), ylim=(least, 1.1))
    axes.figure.legend(frameon=False, loc="outside upper center", ncols=3)
    return _svg(axes)


def rounds_chart(rounds: list[dict[str, Any]]) -> str:
    axes = _axes("Round", "Share of the test images (%)")
    epochs = [{"epoch": one["round"]} | {key: one[key] for key in one if one[key] is not None} for one in rounds]
    _plot(axes, epochs, "accuracy", 100, color=_COLOURS[0], label="Accuracy")
    _plot(axes, epochs, "attack_success", 100, color=_COLOURS[1], label="Attack success")
    axes.set(ylim=(0, 100))
    axes.figure.legend(frameon=False, loc="outside upper center", ncols=2)
    return _svg(axes)


def theft_chart(curve: list[dict[str, Any]]) -> str:
    axes = _axes("Queries", "Agreement with the model (%)")
    for attacker in dict.fromkeys(point["attacker"] for point in curve):
        points = [(point["queries"], 100 * point["agreement"]) for point in curve if point["attacker"] == attacker]
        axes.plot(*zip(*points, strict=True), "o--" if attacker == "hard" else "o-", label=attacker, clip_on=False)
    axes.set(xlim=(0, None), ylim=(0, 100))
    axes.figure.legend(frameon=False, loc="outside upper center", ncols=3)
    return _svg(axes)


def answers_chart(before: torch.Tensor, after: torch.Tensor) -> str:
    return _svg(answers_figure(before, after))


def answers_figure(before: torch.Tensor, after: torch.Tensor) -> Any:
    axes, both = _axes("", ""), torch.cat([before[:500], after[:500]]).numpy()
    places = TSNE(init="random", max_iter=500, random_state=0).fit_transform(both).reshape(2, -1, 2)
    for colour, label, points in zip(_COLOURS, ("Without the guards", "With them"), places, strict=True):
        axes.scatter(*points.T, s=7, color=colour, label=label, rasterized=True)
    axes.set_axis_off()
    axes.figure.set_dpi(120)
    axes.figure.legend(frameon=False, loc="outside upper center", ncols=2)
    return axes
