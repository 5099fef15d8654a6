"""Line charts, as an image file or as SVG for a page."""

import base64
import io
import warnings
from collections.abc import Mapping, Sequence
from typing import IO, Any

from tierkit.system.files import StrPath, write_atomically

Lines = Mapping[str, tuple[Sequence[Any], Sequence[float | None]]]
"""Each line's label, with its x and y values."""

_MAX_MARKED_POINT_COUNT = 40


def write_line_chart(path: StrPath, panels: Mapping[str, Lines], *, x_name: str = "step") -> None:
    """Draw titled panels side by side, in the format of the path's suffix."""
    with write_atomically(path) as temporary_path:
        _draw_panels(temporary_path, temporary_path.suffix[1:], panels, x_name)


def render_chart_url(title: str, lines: Lines, *, x_name: str = "step") -> str:
    """One panel as a data URL, for an `<img>` in a page that needs no other file."""
    image = io.BytesIO()
    _draw_panels(image, "svg", {title: lines}, x_name)
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()


def _draw_panels(target: StrPath | IO[bytes], kind: str, panels: Mapping[str, Lines], x_name: str) -> None:
    # Imported here: matplotlib takes half a second, and most runs draw nothing.
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    style: Any = {"text.parse_math": False, "svg.fonttype": "none", "font.size": 9}
    with rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser has its own fonts
        figure = Figure(figsize=(5 * len(panels), 3), layout="constrained")
        for axes, (title, lines) in zip(
            figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True
        ):
            artists = [
                axes.plot(
                    x, y, marker="o" if len(x) <= _MAX_MARKED_POINT_COUNT else "", markersize=3, linewidth=1.3
                )[0]
                for x, y in lines.values()
            ]
            axes.set(title=title, xlabel=x_name)
            axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
            axes.spines[["top", "right"]].set_visible(False)
            axes.grid(alpha=0.25)
            axes.legend(artists, list(lines), frameon=False)
        figure.savefig(target, format=kind, dpi=120)
