"""The shape of the package: small folders, Python throughout, and imports that go one way."""

import ast
import re
import subprocess
import sys
from importlib import import_module
from importlib.util import resolve_name
from pathlib import Path

import pytest

import infdim_bayes as ib
from infdim_bayes import extend

PACKAGE = Path(ib.__file__).parent
ORDER = [
    "version",
    "errors",
    "runtime",
    "linalg",
    "linalg.solvers",
    "core.dates",
    "core.sensors",
    "core.distributions",
    "core.models",
    "core.likelihoods",
    "core",
    "fem.geometry",
    "fem",
    "fem.periodic",
    "fem.priors",
    "fem.equations",
    "fem.pde",
    "inference",
    "inference.restart",
    "inference.optimize",
    "inference.gaussian",
    "inference.sampling",
    "inference.transport",
    "inference.validation",
    "inference.decisions",
    "materials",
    "io",
    "io.rasters",
    "io.maps",
    "io.meshes",
    "io.observations",
    "io.plotting",
    "io.results",
    "extend",
    "physics",
    "physics.impedance",
    "physics.scattering",
    "physics.seismic",
]
"""Each of these imports only itself and those before it. A module belongs to the longest name that it starts with."""
FINITE_ELEMENTS = {"dolfinx", "ufl", "basix", "ffcx"}
WITHOUT_FINITE_ELEMENTS = {"runtime", "linalg", "core", "inference"}
MODULES = [
    path for path in PACKAGE.rglob("*.py") if path != PACKAGE / "__init__.py" and "examples" not in path.parts
]


def position(name):
    """The place in `ORDER` of a dotted name in the package. The package's own namespace comes after all."""
    homes = [home for home in ORDER if f"{name}.".startswith(f"{PACKAGE.name}.{home}.")]
    return ORDER.index(max(homes, key=len)) if homes else len(ORDER)


def forbidden_imports(source, module):
    """Return the names that this source, of the `module`, imports against the rules."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            origin = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            names += [f"{origin}.{alias.name}" for alias in node.names]

    def is_forbidden(name):
        parts = name.split(".")
        if parts[0] == PACKAGE.name and position(name) > position(module):
            return True
        is_finite_element = parts[0] in FINITE_ELEMENTS or parts[:2] == [PACKAGE.name, "fem"]
        return is_finite_element and module.split(".")[1] in WITHOUT_FINITE_ELEMENTS

    return list(filter(is_forbidden, names))


def test_a_module_imports_only_what_comes_before_it():
    faults = {}
    for path in MODULES:
        module = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)
        assert position(module) < len(ORDER), f"{module} has no place in ORDER"
        if names := forbidden_imports(path.read_text(), module):
            faults[module] = names
    assert not faults


@pytest.mark.parametrize(
    "source",
    [
        "from ...physics.scattering.shape import StarShape",
        "from ... import errors, fem",
        "from ..validation import assessment",
        "from infdim_bayes.fem import field_space",
        "from infdim_bayes import MaternPrior",
        "import numpy, infdim_bayes.io.files as files",
        "import infdim_bayes",
        "def late():\n    from dolfinx.fem import Function",
    ],
)
def test_every_spelling_of_an_import_is_seen(source):
    allowed = "import io\nfrom ...core import posterior\nfrom . import fem\n"
    assert len(forbidden_imports(allowed + source, "infdim_bayes.inference.sampling.mcmc")) == 1


def test_the_package_has_no_c_file():
    assert not [path for path in PACKAGE.rglob("*") if path.suffix in (".c", ".h", ".cpp", ".pyx")]


def test_importing_the_package_leaves_out_scipys_statistics():
    """They take 20 MB on every rank. After a plain `import scipy`, they are loaded on first use."""
    script = "import sys, infdim_bayes; assert 'scipy.stats' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True, cwd=PACKAGE.parent)


def test_no_folder_has_more_than_twelve_modules():
    for folder in {path.parent for path in MODULES}:
        assert len([path for path in folder.glob("*.py") if path.stem != "__init__"]) <= 12, folder


def test_the_applications_take_from_extend_all_that_it_offers():
    faults = [
        f"{path.name}: {alias.name} from {node.module}"
        for path in (PACKAGE / "physics").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom)
        and re.match(r"infdim_bayes\.(?!extend|physics)", node.module or "")
        for alias in node.names
        if alias.name in extend.__all__
        and getattr(import_module(node.module), alias.name) is getattr(extend, alias.name)
    ]
    assert not faults
