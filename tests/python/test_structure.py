"""The layers include only those below them, and one file has PyTorch's private names."""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
# Each layer, its public headers, and the layers right below it.
LAYERS = {
    "core": ("config context dtype error view", ""),
    "cpu": ("", "core"),
    "cuda": ("cuda", "core"),
    "ops": ("decoding distillation head ops sampling", "cpu cuda"),
    "arrays": ("", "cpu cuda"),
    "tensor": ("autograd functional tensor", "arrays ops"),
    "nn": ("nn optim softlane", "tensor"),
    "c": ("c_api", "ops"),
    "onnxruntime": ("", "ops"),
    "python": ("", "nn"),
}
OWNERS = {f"{name}.h": layer for layer, (names, _) in LAYERS.items() for name in names.split()}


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


def test_pytorchs_private_names_are_in_one_file(torch):
    """Those of its modules, and the attributes of its tensors and of an `nn.Module`."""
    objects = torch.ones(1), torch.nn.Module()
    attributes = {name for x in objects for name in dir(x) if re.match("_[a-z]", name)}
    private = re.compile(
        rf"(?<!softlane\.)\btorch(\.\w+)*\._[a-zA-Z]|(?<!self)\.({'|'.join(attributes)})\b"
    )
    files = [file for file in (ROOT / "python").rglob("*.py") if "torch" in file.read_text()]
    assert [file.name for file in files if private.search(file.read_text())] == ["_compat.py"]
    assert private.search("head._forward_pre_hooks")


def test_only_the_seam_includes_the_systems_headers():
    others = r"(nanobind|numpy)/.*|cuda_\w+\.h|immintrin\.h|arm_neon\.h|unwind\.h|std(def|int)\.h"
    folders = {
        file.parent.relative_to(ROOT).as_posix()
        for top in ("src", "bindings", "include")
        for file in (ROOT / top).rglob("*.*")
        for header in re.findall(r"#include <(.*\.h)>", file.read_text())
        if not re.fullmatch(others, header)
    }
    assert folders == {"src/core/os"}
