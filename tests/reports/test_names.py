import base64
from xml.etree import ElementTree

import pytest

from stockade.reports import charts
from stockade.reports.comparison import markdown


def test_markdown_shows_names_as_they_are():
    cells = ["<b>*a*</b>", "[x](y)\\|", "_a_ label_smoothing", "two\nlines"]
    assert markdown([cells]).splitlines()[0] == (
        r"| \<b>\*a\*\</b> | \[x](y)\\\| | \_a\_ label_smoothing | two\\nlines |"
    )


@pytest.mark.filterwarnings("error::UserWarning")
def test_charts_show_names_as_they_are():
    name = "$\\frac$ <猫> \x1b"
    rates = {f"{kind}_accuracy": 0.5 for kind in ("robust", "pgd", "clean")}
    for chart in (
        charts.comparison_chart([{"name": name, "images": 1, "robust_interval": (0.4, 0.6), "seconds": 1} | rates]),
        charts.roc_chart([{"attack": name, "fitted_on": False, "roc": [[0.0, 1.0], [0.0, 1.0]]}]),
    ):
        assert r"$\frac$ <猫> \x1b" in ElementTree.fromstring(base64.b64decode(chart.partition(",")[2])).itertext()
