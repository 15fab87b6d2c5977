"""The README and the pages under docs/, as a Markdown parser sees them."""

from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}


def parse_markdown(path):
    return MarkdownIt().enable("table").parse(path.read_text(encoding="utf-8"))


def list_code_blocks(path):
    """The language and text of each block of code. One that is only indented has no language."""
    kinds = "fence", "code_block"
    return [(token.info, token.content) for token in parse_markdown(path) if token.type in kinds]


def list_inline_tokens(path):
    """The links, pictures, code and plain text within its lines."""
    return [span for token in parse_markdown(path) for span in token.children or ()]
