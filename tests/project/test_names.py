"""No test or benchmark names something that is gone, even one that only a GPU can run.

This reads the source. `tests/support/rehearsal.py` finds what shows only when a GPU test runs.
"""

import ast
import inspect
import pathlib
import pkgutil
import re

import pytest

from jaxmma._src.backends import planner

ROOT = pathlib.Path(__file__).parents[2]
FILES = sorted(
    path
    for folder in ("tests", "benchmarks", "examples")
    for path in (ROOT / folder).rglob("*.py")
    if path.name != "test_names.py"
)
# Importing `sharded` would change the number of devices.
OURS = {"jaxmma", *(path.stem for path in ROOT.glob("tests/support/*.py"))} - {"sharded"}
NATIVE_SOURCE = "".join(path.read_text() for path in ROOT.glob("ffi/**/*.cc"))
HANDLERS = set(re.findall(r'"jaxmma_(\w+)"', NATIVE_SOURCE))
FACTS = set(re.findall(r'facts\["(\w+)"\]', NATIVE_SOURCE))
KERNEL_OR_HANDLER = re.compile(r"(?:jaxmma_|(?!quantize))((?:sm\d+|cpu|quantize)_\w*[a-z0-9])")
PATCHERS = ("patch.object", "monkeypatch.setattr", "monkeypatch.delattr")
_UNKNOWN = object()


class Reader(ast.NodeVisitor):
    """Follows the names that a file imports from this project, and lists those that fail."""

    def __init__(self, source):
        self.names, self.faults = {}, []
        self.visit(ast.parse(source))

    def fault(self, node, what):
        self.faults.append(f"line {node.lineno}: {what}")

    def bind(self, node, name, path):
        if path.split(".")[0] in OURS:
            try:
                self.names[name] = pkgutil.resolve_name(path)
            except (ImportError, AttributeError):
                self.fault(node, f"no {path}")

    def visit_Import(self, node):
        for alias in node.names:
            self.bind(node, alias.asname or alias.name, alias.name)
            if alias.asname is None:
                self.bind(node, *[alias.name.split(".")[0]] * 2)

    def visit_ImportFrom(self, node):
        for alias in node.names:
            self.bind(node, alias.asname or alias.name, f"{node.module}.{alias.name}")

    def visit_FunctionDef(self, node):
        """Arguments and variables hide the file's names."""
        outer = self.names
        hidden = {x.arg for x in ast.walk(node) if isinstance(x, ast.arg)}
        hidden |= {
            x.id for x in ast.walk(node) if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)
        }
        self.names = {name: value for name, value in outer.items() if name not in hidden}
        self.generic_visit(node)
        self.names = outer

    visit_Lambda = visit_FunctionDef

    def value(self, node):
        if isinstance(node, ast.Name):
            return self.names.get(node.id, _UNKNOWN)
        if isinstance(node, ast.Attribute) and (owner := self.value(node.value)) is not _UNKNOWN:
            return getattr(owner, node.attr, _UNKNOWN)
        return _UNKNOWN

    def require(self, owner, attribute):
        if (found := self.value(owner)) is not _UNKNOWN and not hasattr(found, attribute):
            self.fault(owner, f"no {ast.unparse(owner)}.{attribute}")

    def visit_Attribute(self, node):
        self.require(node.value, node.attr)
        self.generic_visit(node)

    def visit_Call(self, node):
        if ast.unparse(node.func).endswith(PATCHERS) and isinstance(node.args[1], ast.Constant):
            self.require(node.args[0], node.args[1].value)
        function = self.value(node.func)
        if inspect.isfunction(function) or hasattr(function, "__dataclass_fields__"):
            self.check_arguments(node, inspect.signature(function))
        self.generic_visit(node)

    def check_arguments(self, call, signature):
        args = [x for x in call.args if not isinstance(x, ast.Starred)]
        keywords = {x.arg: x for x in call.keywords if x.arg}
        complete = (len(args), len(keywords)) == (len(call.args), len(call.keywords))
        try:
            (signature.bind if complete else signature.bind_partial)(*args, **keywords)
        except TypeError as error:
            self.fault(call, f"{ast.unparse(call.func)}: {error}")

    def visit_Constant(self, node):
        named = isinstance(node.value, str) and KERNEL_OR_HANDLER.fullmatch(node.value)
        if named and named[1] not in {*planner.KERNELS, *HANDLERS, *FACTS}:
            self.fault(node, f"no kernel or handler {node.value}")


@pytest.mark.usefixtures("nnx")  # `jaxmma.nnx` needs it.
def test_everything_that_is_named_exists():
    faults = {str(path.relative_to(ROOT)): Reader(path.read_text()).faults for path in FILES}
    assert {name: found for name, found in faults.items() if found} == {}


def test_the_handlers_that_the_package_calls_exist():
    backends = pathlib.Path(planner.__file__).parent
    sources = "".join(path.read_text() for path in backends.rglob("*.py"))
    called = set(re.findall(r'"jaxmma_(\w+)"', sources))
    assert called and called <= HANDLERS


@pytest.mark.parametrize(
    "line",
    [
        "from jaxmma._src.backends import hooks",
        "import jaxmma._src.backends.hooks",
        "sm120._padded",
        "sm120.library.LIBRARY.cards",
        "mock.patch.object(sm120, '_padded', None)",
        "def test(monkeypatch): monkeypatch.setattr(sm120.library, 'LIB', None)",
        "sm120.library.Library(cards=())",
        "sm120.library.not_built()",
        "FOLD = 'sm90_decode'",
        "name == 'jaxmma_quantize_orientations'",
    ],
)
def test_a_name_that_is_gone_is_found(line):
    assert len(Reader(f"from jaxmma._src.backends.cuda import sm120\n{line}").faults) == 1
