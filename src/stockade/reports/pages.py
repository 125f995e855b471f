"""Self-contained HTML pages. Pictures are embedded, and all text from users is escaped."""

import io
from typing import Any

import jinja2
import torch
from torch import Tensor

from stockade.core.numbers import format_eps
from stockade.core.tally import Tally
from stockade.reports import charts
from stockade.reports.examples import picture
from stockade.reports.robustness import percent, power


def render(template: str, report: object) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("stockade.reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(percent=percent, eps=format_eps, thousands="{:,}".format, power=power)
    environment.globals.update({name: chart for name, chart in vars(charts).items() if name.endswith("_chart")})
    environment.globals.update(gallery=gallery)
    return environment.get_template(template).render(report=report)


def _png(pixels: Tensor) -> str:
    image, content = picture(pixels), io.BytesIO()
    image.thumbnail((256, 256))
    image.save(content, "png")
    return charts.data_uri("png", content)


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
