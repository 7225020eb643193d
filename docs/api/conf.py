"""Sphinx's settings: ``sphinx-build docs/api build/api``."""

from importlib import metadata

project = "avalanche_isolation"
release = metadata.version(project)
extensions = ["sphinx.ext.autodoc", "sphinx.ext.mathjax", "sphinx.ext.viewcode"]
autodoc_default_options = {"members": True, "member-order": "bysource"}
autodoc_inherit_docstrings = False
add_module_names = False
html_show_copyright = False
