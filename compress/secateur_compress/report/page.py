"""Charts as inline SVG, and pages that escape all other text. The report and the status page share them."""

import io
import threading
import warnings
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any

import jinja2
from markupsafe import Markup

if TYPE_CHECKING:
    from matplotlib.axes import Axes

BLUE, GREEN, RED, AMBER, GREY = "#2563a8", "#1a7f4b", "#c0392b", "#b9770e", "#8a94a0"

_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "text.parse_math": False,  # A layer or a column may have dollar signs in its name.
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.axisbelow": True,
    "axes.grid": True,
    "grid.color": "#e8ebef",
    "legend.frameon": False,
}
_drawing = threading.Lock()  # matplotlib's settings belong to the whole process.


def chart(draw: Callable[["Axes"], object], width: float = 5.0, height: float = 3.2) -> Markup:
    """What `draw` puts on one pair of axes, ready to go into a page. Sizes are in inches."""
    import matplotlib
    from matplotlib.figure import Figure

    with _drawing, matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # The browser draws the text, with its own fonts.
        figure = Figure(figsize=(width, height), layout="tight")
        draw(figure.subplots())
        svg = io.StringIO()
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    text = svg.getvalue()
    return Markup(text[text.index("<svg") :])


def percent(share: float, digits: int = 2) -> str:
    return f"{round(100 * share, digits) + 0.0:.{digits}f}%".replace("-", "−")


@cache
def _environment(package: str) -> jinja2.Environment:
    loaders = [jinja2.PackageLoader(package), jinja2.PackageLoader("secateur_compress.report")]
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader(loaders),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["percent"] = percent
    return environment


def render(package: str, template: str, **values: object) -> str:
    """Fill a template from the `templates` folder of `package`. It may extend "base.html"."""
    return _environment(package).get_template(template).render(values)
