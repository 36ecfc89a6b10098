"""Build with `sphinx-build -W docs docs/_build`, after installing the `docs` extra."""

from importlib.metadata import version as installed_version

project = "numpyro_sb"
release = installed_version("numpyro-sb")
html_title = project
html_theme = "furo"
html_theme_options = {"light_css_variables": {"code-font-size": "75%"}}
html_show_copyright = False
exclude_patterns = ["_build"]

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
myst_heading_anchors = 3
default_role = "literal"
autodoc_member_order = "bysource"
autodoc_typehints = "none"
autodoc_preserve_defaults = True
napoleon_use_ivar = True


def _skip_undocumented_field(app, what, name, member, skip, options):
    """A named tuple's fields would each be shown as "Alias for field number n"."""
    return True if (member.__doc__ or "").startswith("Alias for field number") else None


def setup(app):
    app.connect("autodoc-skip-member", _skip_undocumented_field)
