"""Self-contained HTML pages. Pictures are embedded, and all text from users is escaped."""

import base64
import io
from typing import Any

import jinja2
import torch
from torch import Tensor

from stockade.core.numbers import format_eps
from stockade.core.tally import Tally
from stockade.reports.examples import picture
from stockade.reports.robustness import percent, power

_COLOURS = ("#1f5fa8", "#b3402a")


def render(template: str, report: object) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("stockade.reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(percent=percent, eps=format_eps, thousands="{:,}".format, power=power)
    environment.globals.update(gallery=gallery, accuracy_chart=accuracy_chart, training_chart=training_chart)
    return environment.get_template(template).render(report=report)


def _data_uri(kind: str, content: io.BytesIO) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content.getvalue()).decode()}"


def _png(pixels: Tensor) -> str:
    image, content = picture(pixels), io.BytesIO()
    image.thumbnail((256, 256))
    image.save(content, "png")
    return _data_uri("png", content)


def gallery(tally: Tally, count: int = 8) -> list[dict[str, Any]]:
    """Broken images, evenly spread over the data and not picked for effect."""
    positions = tally.broken_positions
    positions = positions[torch.linspace(0, len(positions) - 1, min(count, len(positions))).long()]
    originals, entries = tally.images[positions], []
    for row, (clean, example) in enumerate(zip(originals.pixels(), tally.examples(positions), strict=True)):
        change, position = example - clean, positions[row]
        gain = 0.5 / max(change.abs().max().item(), 1e-9)
        entries.append(
            {
                "name": f"image {int(originals.indices[row])}" if originals.files is None else originals.files[row],
                "label": originals.class_name(int(tally.labels[position])),
                "prediction": originals.class_name(int(tally.predictions[position])),
                "distance": tally.distances[position].item(),
                "gain": gain,
                "pictures": [_png(image) for image in (clean, 0.5 + gain * change, example)],
            }
        )
    return entries


def _axes(across: str, up: str) -> Any:
    from matplotlib.figure import Figure

    axes = Figure(figsize=(7.5, 3.2), layout="constrained").subplots()
    axes.set(xlabel=across, ylabel=up)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="#e3e6ea")
    return axes


def _svg(axes: Any) -> str:
    content = io.BytesIO()
    axes.figure.savefig(content, format="svg", metadata={"Date": None, "Creator": None})
    return _data_uri("svg+xml", content)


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


def training_chart(epochs: list[dict[str, float]]) -> str:
    axes = _axes("Epoch", "Training loss")
    axes.plot([epoch["epoch"] for epoch in epochs], [epoch["loss"] for epoch in epochs], "o-", color=_COLOURS[0])
    axes.xaxis.get_major_locator().set_params(integer=True)
    return _svg(axes)
