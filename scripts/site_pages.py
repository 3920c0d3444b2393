"""MkDocs hooks that add the READMEs and the changelog to the site, and so check their links too.

In the repository these pages lie above docs/. On the site they lie beside the other pages.
"""

import re
from pathlib import Path
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

_TOP_PAGES = ("README.md", "README.zh.md", "CHANGELOG.md")


def on_files(files: Files, config: MkDocsConfig) -> None:
    repository = Path(config.docs_dir).parent
    for name in _TOP_PAGES:
        files.append(File.generated(config, name, abs_src_path=str(repository / name)))


def on_page_markdown(markdown: str, page: Page, **_: Any) -> str:
    if page.file.src_uri in _TOP_PAGES:
        return markdown.replace("](docs/", "](")
    return re.sub(r"\.\./(?=README|CHANGELOG)", "", markdown)
