"""Rendering HTML pages that need no network, and in which users' text stays text."""

from typing import Any

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined

from tierkit.gates import format_value


def render_page(package: str, template: str, **values: Any) -> str:
    """Render one of the package's `templates/`, which may extend tierkit's `page.html`."""
    loader = ChoiceLoader([PackageLoader(package), PackageLoader("tierkit")])
    environment = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["format_value"] = format_value
    return environment.get_template(template).render(values)
