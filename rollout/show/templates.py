"""The Jinja environment of our pages. It escapes every value that is not marked `safe`."""

from __future__ import annotations

import jinja2

from rollout.common.text import harmless


def environment(*packages: str) -> jinja2.Environment:
    """It finds the files of those packages, and the styles that every page shares."""
    templates = jinja2.Environment(
        loader=jinja2.ChoiceLoader([jinja2.PackageLoader(name, "") for name in (*packages, "rollout.show")]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        # Autoescaping leaves control characters alone, so spell them out in every value that is not markup.
        finalize=lambda value: value if hasattr(value, "__html__") else harmless(str(value)),
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters.update(commas="{:,}".format, rounded="{:.2g}".format)
    templates.globals.update(MAX_LISTED=200)
    return templates
