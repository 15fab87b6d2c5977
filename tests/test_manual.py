"""What the manual refers to exists. tests/apps/examples runs its examples."""

import importlib.util
import inspect
import itertools
import re
import tomllib

import click
import pytest

from scratchnet import nn, optim
from scratchnet_apps.cli import scratchnet
from tests.support.manual import PAGES, ROOT, list_inline_tokens, parse_markdown

PAGES_WITH_LINKS = PAGES | {"CHANGELOG.md": ROOT / "CHANGELOG.md"}
LIBRARY_PAGES = "library", "tensors", "layers", "transformers", "training", "inference"
COMMAND_PAGES = "README", "commands", "signs", "weather", "detect", "watch", "export", "cluster"


def get_anchors(path):
    """As GitHub makes them from the headings."""
    pairs = itertools.pairwise(parse_markdown(path))
    headings = (text.content for opening, text in pairs if opening.type == "heading_open")
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def get_links(path):
    targets = (span.attrs.get("href") or span.attrs.get("src") for span in list_inline_tokens(path))
    return [target for target in targets if target and "://" not in target]


def get_inline_code(path):
    return [span.content for span in list_inline_tokens(path) if span.type == "code_inline"]


def iterate_options(command):
    yield from (name for p in command.params for name in (*p.opts, *p.secondary_opts))
    if isinstance(command, click.Group):
        for name in command.list_commands(context := click.Context(command)):
            yield from iterate_options(command.get_command(context, name))


@pytest.mark.parametrize("page", PAGES_WITH_LINKS)
def test_every_relative_link_leads_to_a_file_and_a_heading(page):
    for link in get_links(path := PAGES_WITH_LINKS[page]):
        file, _, anchor = link.partition("#")
        target = path.parent / file if file else path
        assert target.exists(), link
        assert not anchor or anchor in get_anchors(target), link


@pytest.mark.parametrize("page", PAGES)
def test_every_source_file_and_benchmark_that_is_named_exists(page):
    source = r"(?:scratchnet|apps|kernels|tests|benches|docs|examples|\.ci)/[\w./-]*"
    paths = [text for text in get_inline_code(PAGES[page]) if re.fullmatch(source, text)]
    modules = re.findall(
        r"python -m (benches[\w.]*\w)(?: |$)", "\n".join(get_inline_code(PAGES[page])), re.M
    )
    assert [module for module in modules if not importlib.util.find_spec(module)] == []
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_every_option_on_the_commands_pages_exists():
    written = " ".join(
        text for name in COMMAND_PAGES for text in get_inline_code(PAGES[f"{name}.md"])
    )
    documented = set(re.findall(r"--[a-z][\w-]*", written))
    assert "--tile" in documented and documented - {*iterate_options(scratchnet)} <= {"--help"}


def test_the_readme_leads_to_every_page():
    assert {f"docs/{page}" for page in PAGES} - {*get_links(PAGES["README.md"])} == {
        "docs/README.md"
    }


def test_the_readme_says_why_each_dependency_is_there():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    expected = itertools.chain(project["dependencies"], *project["optional-dependencies"].values())
    packages = {re.match(r"[\w-]+", requirement)[0] for requirement in expected}
    table = PAGES["README.md"].read_text(encoding="utf-8").partition("## Dependencies")[2]
    cells = re.findall(r"^\| ([a-z].*?) \|", table, re.MULTILINE)
    assert {name for cell in cells for name in cell.split(", ")} == packages


def test_signatures_in_the_tables_are_the_real_ones():
    manual = "\n".join(PAGES[f"{name}.md"].read_text(encoding="utf-8") for name in LIBRARY_PAGES)
    listed = re.findall(r"^\| `([A-Z]\w+)\((\w[^`]*)\)` \|", manual, re.MULTILINE)
    assert listed
    for name, arguments in listed:
        real = inspect.signature(getattr(nn if hasattr(nn, name) else optim, name).__init__)
        written = inspect.signature(eval(f"lambda self, {arguments}: None"))
        assert [(p.name, p.default) for p in written.parameters.values()] == [
            (p.name, p.default) for p in real.parameters.values()
        ], name


def test_every_layer_and_optimizer_is_in_the_manual():
    code = (text for name in LIBRARY_PAGES for text in get_inline_code(PAGES[f"{name}.md"]))
    members = (vars(nn) | vars(nn.functional) | vars(optim)).items()
    public = {name for name, member in members if callable(member)}
    assert public - set(re.findall(r"\w+", " ".join(code))) == set()
