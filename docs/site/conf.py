"""Sphinx's settings for `make site`.

The site's root is the repository's, so a relative link means the same here as in plain Markdown. A link to a
file that is no page, such as an example, becomes a download.
"""

import re
from importlib.metadata import version as installed_version
from pathlib import Path

project = "forebay"
release = installed_version(project)

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
root_doc = "README"
include_patterns = ["*.md", "docs/**"]
exclude_patterns = [".*", "build"]
myst_heading_anchors = 6
# Smart quotes would turn the dashes of a flag into one.
smartquotes = False

# In a docstring, `name` is a link if the reference has that name, and otherwise plain code.
default_role = "py:obj"
autodoc_default_options = {"members": True, "member-order": "bysource"}
autodoc_preserve_defaults = True
autoclass_content = "both"
python_maximum_signature_line_length = 90
python_use_unqualified_type_names = True
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"{project} {release}"
html_copy_source = False
html_show_copyright = False


def add_navigation(app, page, source):
    """Make the sidebar from the README's table of pages, with a section for each row."""
    if page != root_doc:
        return
    rows = re.findall(r"^\| (.+?) \| (\[.+) \|$", source[0].partition("\n## Manual\n")[2], re.MULTILINE)
    sections = {task: re.findall(r"\]\((.+?)\)", links) for task, links in rows}
    sections["API reference"] = ["docs/site/api/*"]
    for caption, pages in sections.items():
        options = ["```{toctree}", ":hidden:", ":glob:", f":caption: {caption}"]
        source[0] += "\n".join(["", *options, "", *pages, "```", ""])


def link_to_pages(app, kind, name, documented, options, lines):
    """Turn a docstring's mention of a page, such as docs/sql.md, into a link."""
    lines[:] = [re.sub(r"\b(docs/[\w/-]+)\.md", r":doc:`/\1`", line) for line in lines]


def open_with_readme(app, error):
    if error is None:
        Path(app.outdir, "index.html").write_bytes(Path(app.outdir, "README.html").read_bytes())


def setup(app):
    app.connect("source-read", add_navigation)
    app.connect("autodoc-process-docstring", link_to_pages)
    app.connect("build-finished", open_with_readme)
