"""Sphinx's settings for `make site`.

The site's root is the repository's, so a relative link means the same here as in plain Markdown. A link to a
file that is no page, such as an example, becomes a download.
"""

import inspect
import re
from importlib.metadata import version as installed_version
from pathlib import Path

from sphinx.util.inspect import signature, stringify_signature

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
autodoc_default_options = {
    "members": True,
    "member-order": "bysource",
    # What a class inherits is shown, unless it comes from one of these.
    "inherited-members": "object, BaseException, dict, list, tuple, Filterer, Handler",
}
autodoc_inherit_docstrings = False
autodoc_preserve_defaults = True
napoleon_use_ivar = True
python_maximum_signature_line_length = 90
python_use_unqualified_type_names = True
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"{project} {release}"
html_copy_source = False
html_show_copyright = False

# Users get these from a function, so their constructors are no part of the API.
MADE_BY_FOREBAY = re.compile(r"\w*(Sender|Receiver|Batched|Stats)|Permit|Receipt|Retried|SinkTraits")
INTERNAL_MEMBERS = re.compile(
    r"""forebay\.(sinks|sources|integrations\.django)\..*
    | .*Batcher\.(add_listener|is_calling)
    | .*DeadLetters\.(destination|exports|groups_with_ids|numbers|pins|remember_destination|remove_stream)
    | .*Rate\.limits | .*Retry\.for_stored_items | .*SinkTraits\.(of|retrying|answers_callers)""",
    re.VERBOSE,
)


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
    lines[:] = [re.sub(r"\b(docs/[\w/-]+)\.md", r":doc:`\g<0> </\1>`", line) for line in lines]


def show_constructor(app, kind, name, documented, options, arguments, returned):
    """Show the arguments of a class's `__init__`. Sphinx prefers `__new__`, which takes anything."""
    if not inspect.isclass(documented):
        return None
    if MADE_BY_FOREBAY.fullmatch(documented.__name__):
        return "", None
    if inspect.isfunction(documented.__new__) and inspect.isfunction(documented.__init__):
        found = signature(documented.__init__, bound_method=True)
        return stringify_signature(found, show_return_annotation=False, unqualified_typehints=True), None
    return None


def tidy_signature(app, kind, name, documented, options, arguments, returned):
    """Respell what Sphinx writes but cannot parse: a `ParamSpec`, and a class as a default."""
    tidy = re.sub(r"(~typing\.)?~P\b", "P", arguments or "")
    tidy = re.sub(r"<class '(\w+)'>", r"\1", tidy)
    return (tidy, returned) if arguments and tidy != arguments else None


def skip_internals(app, kind, name, member, skip, options):
    """Leave out the members that only forebay uses, and a named tuple's "Alias for field number 0"."""
    current = app.env.current_document
    if not current.autodoc_class:
        return None
    path = f"{current.autodoc_module}.{current.autodoc_class}.{name}"
    is_alias = str(member.__doc__).startswith("Alias for field number")
    return True if is_alias or INTERNAL_MEMBERS.fullmatch(path) else None


def open_with_readme(app, error):
    if error is None:
        Path(app.outdir, "index.html").write_bytes(Path(app.outdir, "README.html").read_bytes())


def setup(app):
    app.connect("source-read", add_navigation)
    app.connect("autodoc-process-docstring", link_to_pages)
    app.connect("autodoc-process-signature", show_constructor)
    app.connect("autodoc-process-signature", tidy_signature)
    app.connect("autodoc-skip-member", skip_internals)
    app.connect("build-finished", open_with_readme)
