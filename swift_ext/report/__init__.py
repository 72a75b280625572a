"""The HTML pages of `check` and `score`. Each is one file that has no script and loads nothing."""

from __future__ import annotations

from jinja2 import Environment, PackageLoader, StrictUndefined


def render_page(template: str, **values: object) -> str:
    """Fill in one of `templates/`. Every value is escaped, so a dataset's text stays text."""
    environment = Environment(
        loader=PackageLoader(__name__), autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(thousands="{:,}".format, percent="{:.2%}".format)
    return environment.get_template(template).render(**values)
