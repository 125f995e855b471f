"""The report of `screen`."""

import csv
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor
lazy from PIL import Image, ImageDraw

from stockade.backdoors.screening.pool import Screening
from stockade.core.images import Images
from stockade.reports.examples import picture, write_set
from stockade.reports.report import NOT_JSON, Report, Writers
from stockade.reports.robustness import percent

_SHOWN, _ACROSS, _TILE = 60, 10, 96


@dataclass(kw_only=True, repr=False, eq=False)
class ScreenReport(Report):
    images: int
    scores: list[float]  # one for each image read; higher is more suspect
    indices: list[int]  # of those images, in the whole input
    flagged: list[int]  # indices into the whole input
    false_positive_rate: float | None
    false_positive_basis: str
    per_class: list[dict[str, Any]]  # the classes with flagged images, most first
    groups: list[dict[str, Any]]
    not_searched: list[str]
    details: dict[str, Any]
    kept: Images = field(metadata=NOT_JSON)  # any command takes it as data
    data: Images = field(metadata=NOT_JSON)  # with the model's answers, if it had no labels
    is_flagged: Tensor = field(metadata=NOT_JSON)
    root: Path | None = field(metadata=NOT_JSON)  # where the images' files are

    template: ClassVar = "screen.html"
    outputs: ClassVar = ("scores.csv", "suspects.png", "keep.csv", "keep.npz")

    @classmethod
    def of(cls, found: Screening, images: Images, labelled: Images, root: Path | None, **rest: Any) -> Self:
        assert labelled.labels is not None
        sizes, counts = labelled.labels.bincount(), labelled.labels[found.flagged].bincount()
        per_class = [
            {"label": label, "name": labelled.class_name(label), "images": int(sizes[label]), "flagged": int(count)}
            for count, label in sorted(zip(counts.tolist(), range(len(counts)), strict=True), reverse=True)
            if count
        ]
        total = int(counts.sum())
        finding = f"None of {len(images):,} images was flagged as poisoned."
        if total:
            most = per_class[0]
            finding = f"{total:,} of {len(images):,} images ({percent(total / len(images))}) were flagged, "
            finding += (
                f"{'all' if most['flagged'] == total else format(most['flagged'], ',')} of them in {most['name']}."
            )
            if (rate := found.false_positive_rate) and not found.groups:
                finding += f" This rule flags about {percent(rate)} of clean images too."
            elif rate is None:
                finding += " This rule can flag as many in clean data, so look at them."
        return cls(
            command="screen",
            finding=finding,
            images=len(images),
            scores=found.scores.tolist(),
            indices=images.indices.tolist(),
            flagged=images.indices[found.flagged].tolist(),
            false_positive_rate=found.false_positive_rate,
            false_positive_basis=found.basis,
            per_class=per_class,
            groups=[{"name": labelled.class_name(group["label"]), **group} for group in found.groups],
            not_searched=list(found.not_searched),
            details=dict(found.details),
            kept=images[~found.flagged],
            data=labelled,
            is_flagged=found.flagged,
            root=root if images.files else None,
            **rest,
        )

    def writers(self) -> Writers:
        return {
            "scores.csv": self._write_scores,
            "suspects.png": self._write_sheet,
            "keep.csv": self._write_list,
            "keep.npz": None if self.root or not self.kept else lambda path: write_set(path, self.kept),
        }

    def suspects(self) -> list[dict[str, Any]]:
        """The most suspect images, the flagged first."""
        order = sorted(zip(self.is_flagged.tolist(), self.scores, range(self.images), strict=True), reverse=True)
        shown = self.data[torch.tensor([at for _, _, at in order[:_SHOWN]])]
        return [
            {"index": index, "name": file or f"image {index}", "label": label, "score": score, "flagged": flagged}
            | {"pixels": pixels}
            for (index, file, label), (flagged, score, _), pixels in zip(
                _rows(shown), order, shown.pixels(), strict=False
            )
        ]

    def _write_scores(self, path: Path) -> None:
        rows = zip(_rows(self.data), self.scores, self.is_flagged.tolist(), strict=True)
        lines = (
            (index, _as_text(file, "'"), _as_text(label, "'"), f"{score:.6g}", int(flagged))
            for (index, file, label), score, flagged in rows
        )
        _write_csv(path, ("index", "file", "label", "score", "flagged"), lines)

    def _write_list(self, path: Path) -> None:
        """Where the images are files, `--data` reads it, and drops the space that keeps a formula as text."""
        columns = ("index", "path", "label")[: 2 if self.kept.labels is None else 3]
        lines = (
            (index, _as_text(str(self.root / file) if self.root else file, " "), _as_text(label, " "))[: len(columns)]
            for index, file, label in _rows(self.kept)
        )
        _write_csv(path, columns, lines)

    def _write_sheet(self, path: Path) -> None:
        suspects, pitch = self.suspects(), (_TILE + 4, _TILE + 18)
        sheet = Image.new("RGB", (_ACROSS * pitch[0], -(-len(suspects) // _ACROSS) * pitch[1]), "white")
        for number, one in enumerate(suspects):
            pixels, (row, column) = one["pixels"], divmod(number, _ACROSS)
            size = [max(side * _TILE // max(pixels.shape[1:]), 1) for side in pixels.shape[1:]]
            left, top = column * pitch[0] + 2, row * pitch[1] + 2
            sheet.paste(picture(F.adaptive_avg_pool2d(pixels, (size[0], size[1]))), (left, top))
            caption, colour = f"{one['index']}: {one['score']:.3g}", "#b3402a" if one["flagged"] else "#59636e"
            ImageDraw.Draw(sheet).text((left, top + _TILE + 1), caption, colour)
        sheet.save(path, "png")


def _rows(images: Images) -> Iterable[tuple[int, str, str]]:
    """Each image's index, file name and label."""
    names, blank = images.class_names, [""] * len(images)
    labels = blank if images.labels is None else [names[at] if names else str(at) for at in images.labels.tolist()]
    return zip(images.indices.tolist(), images.files or blank, labels, strict=True)


def _as_text(cell: str, guard: str) -> str:
    """A spreadsheet would run a cell that begins like a formula."""
    return guard + cell if cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell


def _write_csv(path: Path, headings: Iterable[str], lines: Iterable[Iterable[object]]) -> None:
    with path.open("w", newline="", encoding="utf-8", errors="surrogateescape") as file:
        writer = csv.writer(file)
        writer.writerow(headings)
        writer.writerows(lines)
