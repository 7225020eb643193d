"""Sphinx's settings: ``sphinx-build docs build/docs``.

The pages are Markdown whose links work on GitHub. In the site, a link to a file outside
``docs`` downloads that file. A link to a source file of the package, with a public name
in backticks as its text, leads to that name in the API reference.
"""

import re
from importlib import metadata

project = "avalanche_isolation"
release = metadata.version(project)
extensions = [
    "myst_parser",
    "sphinx.ext.autodoc",
    "sphinx.ext.mathjax",
    "sphinx.ext.viewcode",
]
myst_heading_anchors = 4
autodoc_default_options = {"members": True, "member-order": "bysource"}
autodoc_inherit_docstrings = False
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented"
add_module_names = False
html_show_copyright = False
html_theme_options = {"page_width": "1100px", "sidebar_width": "260px"}

_TO_SOURCE = re.compile(r"\[`([\w.]+)`\]\((?:\.\./)+avalanche_isolation/[\w/]+\.py\)")
_TO_MARKDOWN = re.compile(r"\[([^]]+)\]\(([^):#]+\.md)(?:#[^)]*)?\)")


def _adapt_links(app, docname, source):
    def download(link):  # MyST does this by itself for every suffix but .md.
        path, _ = app.env.relfn2path(link[2], docname)
        text = link[1].replace("`", "")
        return f"{{download}}`{text} <{link[2]}>`" if path.startswith("..") else link[0]

    source[0] = _TO_MARKDOWN.sub(download, _TO_SOURCE.sub(r"{any}`\1`", source[0]))


def setup(app):
    app.connect("source-read", _adapt_links)
