"""The layers include only those below them, and the public names are those on the list."""

import importlib
import inspect
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
# Each layer, its public headers, and the layers right below it.
LAYERS = {
    "core": ("config context dtype error view", ""),
    "cpu": ("", "core"),
    "cuda": ("cuda", "core"),
    "ops": ("distillation ops sampling", "cpu cuda"),
    "arrays": ("", "cpu cuda"),
    "tensor": ("autograd functional tensor", "arrays ops"),
    "nn": ("nn optim softlane", "tensor"),
    "c": ("c_api", "ops"),
    "onnxruntime": ("", "ops"),
    "python": ("", "nn"),
}
OWNERS = {f"{name}.h": layer for layer, (names, _) in LAYERS.items() for name in names.split()}
DECLARATION = r"(?m)^(?:  )?(?!return|throw|for|if)\w[\w:<>,&* ]*[ &*](\w+)(?:\(| = |;)"
MODULES = """softlane softlane.amp softlane.autograd softlane.cuda softlane.cuda.amp softlane.nn
    softlane.nn.functional softlane.onnx softlane.optim softlane.special softlane.torch
    softlane.transformers softlane.trl"""


def at_or_below(layer):
    return {layer}.union(*map(at_or_below, LAYERS[layer][1].split()))


def test_a_layer_includes_only_those_below_it():
    faults, includes = [], 0
    for folder in ("src", "bindings", "include"):
        for file in (path for path in (ROOT / folder).rglob("*") if path.is_file()):
            own = OWNERS[file.name] if folder == "include" else file.relative_to(ROOT).parts[1]
            for top, rest in re.findall(r'#include "(\w+)/(.*)"', file.read_text()):
                includes += 1
                is_hidden = folder == "include" and top != "softlane"
                if is_hidden or (OWNERS[rest] if top == "softlane" else top) not in at_or_below(
                    own
                ):
                    faults.append(f"{file.relative_to(ROOT)} includes {top}/{rest}")
    assert (faults, includes > 300) == ([], True)


def test_front_ends_use_only_the_public_ops():
    files = [path for path in (ROOT / "bindings").rglob("*") if path.is_file()]
    assert [file.name for file in files if '#include "ops/' in file.read_text()] == []
    assert any('#include "softlane/ops.h"' in file.read_text() for file in files)


def test_pytorchs_private_names_are_in_one_file():
    private = re.compile(r"(?<!softlane\.)\btorch(\.\w+)*\._[a-zA-Z]")
    files = (ROOT / "python").rglob("*.py")
    assert [file.name for file in files if private.search(file.read_text())] == ["_compat.py"]


def signature_of(value):
    """Without annotations. Functions of the extension have none."""
    try:
        signature = inspect.signature(value)
    except (TypeError, ValueError):
        return ""
    parameters = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return re.sub(r" at 0x\w+", "", str(inspect.Signature(parameters)))


def python_names():
    for module in map(importlib.import_module, MODULES.split()):
        for name in module.__all__:
            value = getattr(module, name)
            is_class = inspect.isclass(value)
            owners = [
                c for c in getattr(value, "__mro__", ()) if c.__module__.startswith("softlane")
            ]
            is_own = not is_class or any({"__init__", "__new__"} & set(vars(c)) for c in owners)
            yield f"{module.__name__}.{name}{signature_of(value) if is_own else ''}"
            for member in {key for c in owners if is_class for key in vars(c) if key[0] != "_"}:
                signature = signature_of(getattr(value, member, None))
                yield f"{module.__name__}.{name}.{member}{signature}"


def cpp_names():
    """The types, enumerators and functions that each header declares, and its structs' fields."""
    for header in (ROOT / "include" / "softlane").iterdir():
        text = re.sub(r"//.*", "", header.read_text())
        text = re.sub(r"(?ms)^ private:.*?^};", "", text)
        names = re.findall(r"\b(?:class|struct|concept|using) (\w\w+)", text)
        names += re.findall(DECLARATION, text)
        names += re.findall(r"\bk[A-Z]\w+|\bSOFTLANE_\w+", text)
        yield from (f"<softlane/{header.name}> {name}" for name in names)


@pytest.mark.usefixtures("torch", "transformers", "trl")
def test_the_public_names_are_those_on_the_list(request):
    """A line that goes or changes may break a program. Add new ones with --update-names."""
    found = sorted({*python_names(), *cpp_names()})
    listed = Path(__file__).with_name("public_names.txt")
    if request.config.getoption("--update-names"):
        listed.write_text("\n".join(found) + "\n")
    assert found == listed.read_text().splitlines()
