"""The manual's Python blocks run, and what it links to or names exists."""

import fnmatch
import functools
import pathlib
import re

import jax.numpy as jnp
import pytest

import families
import jaxmma
from jaxmma._src.backends import planner

ROOT = pathlib.Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
OPTIONAL_IMPORT = re.compile(r"^(?:from|import) (flax|matplotlib|optax|orbax)\b", re.MULTILINE)
FENCED = re.compile(r"^```.*?^```$", re.MULTILINE | re.DOTALL)
SOURCE = re.compile(r"[\w./*]*[\w*]\.(?:py|cc|cu|cuh|h|cmake|ipynb|md)\b")
FOLDER_OR_SCRIPT = re.compile(r"(?<=`)[\w./]+/(?=`)|\.ci/\w+(?![\w.])")
WRITTEN_BY_EXAMPLES = {"losses/"}


def readme_names():
    """The arrays and the model that the README leaves to its reader."""
    return {
        "params": {"kernel": jnp.asarray(families.gaussian((128, 128), 3))},
        "apply": lambda params, x: x @ params["kernel"],
        "loss": lambda params, x: jnp.sum(x @ params["kernel"]),
        "x": jnp.asarray(families.gaussian((8, 128)), jnp.bfloat16),
        "weights": jnp.asarray(families.gaussian((128, 64), 1)),
        **dict.fromkeys(("wq", "wk", "wv", "gate", "up", "down"), jnp.eye(128, dtype=jnp.bfloat16)),
        "experts": [jnp.asarray(families.gaussian((2, 128, 128), seed)) for seed in range(3)],
        "expert_ids": jnp.arange(8)[:, None] % 2,
        "expert_weights": jnp.ones((8, 1)),
    }


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_python_blocks(request, page):
    """The blocks of one page share their names."""
    text = page.read_text(encoding="utf-8")
    names = {"__name__": "__main__"} | (readme_names() if page.name == "README.md" else {})
    blocks = list(BLOCK.finditer(text))
    assert len(blocks) == text.count("```python"), "a block is indented or not closed"
    for block in blocks:
        for module in OPTIONAL_IMPORT.findall(block[1]):
            pytest.importorskip(module)
        if "from flax import nnx" in block[1]:
            request.getfixturevalue("nnx")
        # Blank lines in front make a traceback give the page's own line numbers.
        source = "\n" * text.count("\n", 0, block.start(1)) + block[1]
        exec(compile(source, page, "exec"), names)


def prose(page):
    return FENCED.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "examples/tour.ipynb"], ids=lambda page: page.name)
def test_links(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^) ]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


@functools.cache
def project_paths():
    """Each with a slash in front, and a folder also with one behind."""
    names = (".ci", "benchmarks", "build_backend", "cmake", "docs", "examples", "ffi", "tests")
    folders = [pathlib.Path(jaxmma.__file__).parent, *(ROOT / name for name in names)]
    return [f"/{page.name}" for page in ROOT.glob("*.md")] + [
        f"/{path.relative_to(folder.parent).as_posix()}{'/' * path.is_dir()}"
        for folder in folders
        for path in (folder, *folder.rglob("*"))
    ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_named_paths(page):
    """A page may leave off a path's leading folders."""
    text = re.sub(r"\]\([^)]*\)", "]", BLOCK.sub("", page.read_text(encoding="utf-8")))
    named = {*SOURCE.findall(text), *FOLDER_OR_SCRIPT.findall(text)} - WRITTEN_BY_EXAMPLES
    assert {name for name in named if not fnmatch.filter(project_paths(), f"*/{name}")} == set()


def test_named_kernels():
    def named(page):
        return set(re.findall(r"`((?:sm\d+|cpu)_\w+)`", prose(page)))

    assert named(ROOT / "docs/kernels.md") == set(planner.KERNELS)
    assert {
        (page.name, name) for page in PAGES for name in named(page) - {*planner.KERNELS}
    } == set()
