import importlib.util
import sys

import pytest


def import_adapter(monkeypatch, name, without):
    """Run an adapter's module afresh, as if some packages were not installed."""
    for package in without:
        monkeypatch.setitem(sys.modules, package, None)
    spec = importlib.util.find_spec(f"streamkit.integrations.{name}")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.EmptyCacheHook


@pytest.mark.parametrize("name", ["lightning", "transformers", "mmengine"])
def test_a_missing_framework_gives_the_install_line(monkeypatch, name):
    with pytest.raises(ImportError, match=f"pip install {name}$"):
        import_adapter(monkeypatch, name, without=[name, "pytorch_lightning"])


@pytest.mark.parametrize(
    ("present", "absent"), [("lightning", "pytorch_lightning"), ("pytorch_lightning", "lightning")]
)
def test_either_lightning_package_is_enough(monkeypatch, present, absent):
    package = pytest.importorskip(present)
    assert isinstance(import_adapter(monkeypatch, "lightning", [absent])(), package.Callback)
