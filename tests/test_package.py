import ast
import graphlib
import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest

import batchenv
from scripts import surface
from tests import scripts
from tests.needs import need
from tests.remote.servers import XServer

# A module may import from its own line and from those below it.
LAYERS = [
    {"__main__", "cli"},
    {"testing", "native", "libenv", "gym_envs", "computer"},
    {"service"},
    {"tools"},
    {"recorders"},
    {"interactive"},
    {"adapters"},
    {"registry"},
    {"twins"},
    {"remote"},
    {"envs"},
    {"interop"},
    {"pool"},
    {"wrappers", "pictures"},
    {"checkpoints"},
    {"core"},
    {"system"},
    {"types", "types_np", "types_th", "errors", "profile", "__version__"},
]
PACKAGE = scripts.ROOT / "batchenv"
FIXTURES = scripts.ROOT / "tests" / "fixtures"


def height(name):
    return next((-i for i, layer in enumerate(LAYERS) if name in layer), None)


def imports_of(path):
    """The dotted names that a module imports, by a statement or by a path in a string."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom | ast.Import):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)
        elif isinstance(node, ast.Constant) and re.fullmatch(
            r"\w+(\.\w*){2,}:?\w*", str(node.value)
        ):
            yield node.value.partition(":")[0]


def test_imports_point_down_the_layers():
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        # `types_th` is at the bottom, but has to name its extra.
        allowed = height("system" if own == "types_th" else own)
        for name in imports_of(path):
            if name.startswith("batchenv."):
                assert height(name.split(".")[1]) <= allowed, f"{path} imports {name}"


def test_no_modules_import_each_other_in_a_circle():
    paths = {
        ".".join(path.relative_to(scripts.ROOT).with_suffix("").parts): path
        for path in PACKAGE.rglob("*.py")
    }
    graph = {
        module: {n if n in paths else n.rpartition(".")[0] for n in imports_of(path)} - {module}
        for module, path in paths.items()
    }
    assert set(graphlib.TopologicalSorter(graph).static_order()) >= set(paths)


def test_no_two_classes_share_a_name():
    paths = set(PACKAGE.rglob("*.py")) - {PACKAGE / "system" / "windows.py"}
    trees = [ast.parse(path.read_text()) for path in paths]
    names = [node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef)]
    assert not [name for name, count in Counter(names).items() if count > 1]


def public_names(system):
    def names_in(body, prefix):
        for node in body:
            targets = [x.id for x in getattr(node, "targets", ()) if isinstance(x, ast.Name)]
            for name in filter(None, [getattr(node, "name", None), *targets]):
                if not name.startswith("_"):
                    yield prefix + name
                    yield from names_in(node.body, f"{name}.") if name.istitle() else ()

    return set(names_in(ast.parse((PACKAGE / "system" / f"{system}.py").read_text()).body, ""))


def test_windows_has_all_that_posix_has_but_forks():
    assert public_names("posix") - public_names("windows") == {"Child.fork", "Child.disown"}


def test_the_http_service_imports_nothing_of_vnc():
    for path in (PACKAGE / "service" / "http").glob("*.py"):
        assert not [name for name in imports_of(path) if name.startswith("batchenv.remote")], path


def test_the_public_names_signatures_flags_and_routes_are_as_pinned():
    """See CONTRIBUTING.md before changing a line of the pin."""
    assert surface.surface() == surface.SURFACE.read_text()


def failed_check():
    with pytest.raises(AssertionError) as caught:
        batchenv.check_env(lambda: 1 / 0)
    return SimpleNamespace(error=caught.value)


def test_the_attributes_that_the_guides_name_are_on_real_objects(tmp_path):
    def counting():
        return batchenv.testing.CountingEnv()

    class Keeper(batchenv.StepWrapper):
        def prefetch(self, event):
            events[type(event).__name__] = lambda: event

    events = {}
    keeper = Keeper(batchenv.make("native/CartPole-v1"))
    keeper.act([0])
    batchenv.reset(keeper)
    keeper.callmethod("set_state", [{}])
    builders = {
        **events,
        "BatchEnvError": batchenv.BatchEnvError,
        "ConcatEnv": lambda: batchenv.ConcatEnv([counting()]),
        "Dataset": lambda: batchenv.Dataset(FIXTURES / "dataset-v1"),
        "Env": counting,
        "Monitor": lambda: batchenv.Monitor(counting(), tmp_path, False),
        "PoolEnv": lambda: batchenv.SubprocEnv(counting, start_method="fork"),
        "VideoRecorderWrapper": lambda: batchenv.VideoRecorderWrapper(
            batchenv.testing.TimingEnv(), tmp_path
        ),
        "VNCEnv": lambda: batchenv.VNCEnv(1, "CartPole-v1"),
        "Wrapper": lambda: batchenv.Wrapper(counting()),
        "check_env": failed_check,
        "load_trajectories": lambda: batchenv.load_trajectories(FIXTURES / "episodes-v1"),
    }
    for name, attributes in surface.ATTRIBUTES.items():
        thing = builders[name.removeprefix("batchenv.")]()
        try:
            for attribute in attributes:
                f"{{.{attribute}}}".format(thing)  # which raises if it is missing
        finally:
            getattr(thing, "close", lambda: None)()


def test_the_site_builds_strictly_with_its_reference_and_its_search(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--site-dir", tmp_path]
    done = subprocess.run(command, cwd=scripts.ROOT, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stderr  # as it does not for a link that leads nowhere
    assert 'id="batchenv.Env.observe"' in (tmp_path / "api.html").read_text()
    assert "CleanRL" in (tmp_path / "search" / "search_index.json").read_text()


def test_type_checkers_see_every_name_that_is_imported_on_use():
    need("stable_baselines3", "torch")  # since `__all__` leaves out what cannot be imported
    for package in (batchenv, batchenv.remote):
        source = Path(package.__file__).read_text()
        assert sorted(re.findall(r"\b([a-zA-Z]\w+) as \1\b", source)) == package.__all__


def test_the_core_needs_no_extra_and_a_missing_one_names_its_install(tmp_path):
    source = """
        for name in __import__("batchenv.system.extras").system.extras._PACKAGES:
            sys.modules[name] = None
        from batchenv import *
        from batchenv.remote import *
        import batchenv, pydoc
        pydoc.render_doc(batchenv)
        batchenv.SubprocEnv(batchenv.testing.TimingEnv).observe()
        for use in (lambda: batchenv.make("CartPole-v1"), lambda: batchenv.ToGymnasiumVectorEnv):
            try:
                use()
            except ImportError as error:
                print(error)
    """
    assert scripts.run(source, tmp_path).count("pip install gymnasium") == 2


PAGES = [*sorted(scripts.ROOT.glob("*.md")), *sorted((scripts.ROOT / "docs").glob("*.md"))]
EXAMPLES = {page.name: re.findall(r"```python\n(.*?)```", page.read_text(), re.S) for page in PAGES}
EXAMPLES_NEED = {
    "from-gym3.md": ["procgen"],
    "from-sb3.md": ["stable_baselines3"],
    "computer.md": ["Xvnc", "xterm", "chromium"],
    "datasets.md": ["torch"],
    "recipes.md": ["skrl", "torchrl"],
    "libenv.md": ["cc", "procgen"],
    "recording.md": ["minari"],
    "scaling.md": ["ray"],
    "serving.md": ["Xvnc", "xterm"],
}


@pytest.mark.parametrize("page", [name for name, blocks in EXAMPLES.items() if blocks])
def test_the_examples_in_the_docs_run(page, tmp_path):
    shutil.copy(scripts.ROOT / "examples" / "corridor.c", tmp_path)
    need(*EXAMPLES_NEED.get(page, ()))
    variables = {**os.environ, "MINARI_DATASETS_PATH": str(tmp_path)}
    scripts.run("\n".join(EXAMPLES[page]), tmp_path, env=variables)  # which fails if they do


def test_the_example_of_a_remote_runs_against_its_server(tmp_path):
    (source,) = re.findall(r"```py\n(.*?)```", (scripts.ROOT / "docs/remote.md").read_text(), re.S)
    with XServer() as server:
        source = source.replace("5907", str(server.port))
        assert scripts.run(f"{source}print(ob.shape)", tmp_path) == "(1, 240, 320, 3)\n"
