"""Self-contained HTML pages. Pictures are embedded, and all text from users is escaped."""

import io
from collections.abc import Callable
from typing import Any

import jinja2
import torch
from torch import Tensor
lazy from matplotlib import colormaps

from stockade.core.numbers import format_eps
from stockade.core.pooling import stretched
from stockade.reports import charts
from stockade.reports.examples import picture
from stockade.reports.robustness import RobustnessReport, percent, power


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
    environment.globals.update(gallery=gallery, png=_png, trigger_pictures=trigger_pictures)
    return environment.get_template(template).render(report=report)


def _png(pixels: Tensor) -> str:
    image, content = picture(pixels), io.BytesIO()
    image.thumbnail((256, 256))
    image.save(content, "png")
    return charts.data_uri("png", content)


def _overlaid(pixels: Tensor, heat: Tensor) -> Tensor:
    colours = colormaps["inferno"](stretched(heat[None, None], pixels.shape[1:])[0, 0].numpy())
    return 0.4 * pixels.mean(0) + 0.6 * torch.from_numpy(colours[..., :3]).permute(2, 0, 1).float()


def _compared(clean: Tensor, changed: Tensor) -> tuple[list[str], float]:
    """Pictures of an image, of the change to it and of the result; and how much the second is amplified."""
    gain = 0.5 / max((changed - clean).abs().max().item(), 1e-9)
    return [_png(image) for image in (clean, 0.5 + gain * (changed - clean), changed)], gain


def trigger_pictures(trigger: Callable[[Tensor], Tensor], example: Tensor) -> tuple[list[str], float]:
    return _compared(example, trigger(example[None])[0])


def gallery(report: RobustnessReport, count: int = 8) -> list[dict[str, Any]]:
    tally, heat = report.tally, report.activation_maps
    positions = tally.shown_positions() if heat else tally.shown_positions(count)
    originals, entries = tally.images[positions], []
    for row, (clean, example) in enumerate(zip(originals.pixels(), tally.examples(positions), strict=True)):
        position, (pictures, gain) = positions[row], _compared(clean, example)
        entries.append(
            {
                "name": f"image {int(originals.indices[row])}" if originals.files is None else originals.files[row],
                "label": originals.class_name(int(tally.labels[position])),
                "prediction": originals.class_name(int(tally.predictions[position])),
                "distance": tally.distances[position].item(),
                "gain": gain,
                "pictures": pictures,
                "maps": heat
                and [_png(_overlaid(clean, heat.clean[row])), _png(_overlaid(example, heat.attacked[row]))],
            }
        )
    return entries
