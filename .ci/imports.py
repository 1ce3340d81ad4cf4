"""Fails if a module of the library imports from one that is listed after it in docs/code.md."""

import re
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
# These only export, document or test what the others define.
OUTSIDE = {"lib", "grpc", "manual", "test_util", "testing"}


def module_order() -> list[str]:
    table = (ROOT / "docs/code.md").read_text().split("## Modules")[1].split("\n## ")[0]
    cells = re.findall(r"^\| (`.*?) \|", table, re.MULTILINE)
    return [name for cell in cells for name in re.findall(r"`(\w+)/?`", cell)]


def imported(path: Path, text: str) -> set[str]:
    """The top-level names that the code of a file uses. Comments and unit tests do not count."""
    code = re.sub(r"//.*", "", text.split("#[cfg(test)]\nmod tests")[0])
    depth = len(path.parts) - (path.name == "mod.rs")
    to_root = "|".join([r"\bcrate::", r"\b" + "super::" * depth])
    return set(re.findall(rf"(?:{to_root})(\w+|\{{|\*)", code))


def faults(files: dict[Path, str], order: list[str]) -> list[str]:
    found = []
    for path, text in files.items():
        module = path.parts[0].removesuffix(".rs")
        if module in OUTSIDE or path.name == "tests.rs":
            continue
        if module not in order:
            found.append(f"src/{path}: docs/code.md does not list {module}")
            continue
        allowed = set(order[: order.index(module) + 1])
        found += [f"src/{path} imports {name}" for name in sorted(imported(path, text) - allowed)]
    return found


order = module_order()
for wrong in ["use crate::engine::Call;", "crate::Policy::new()", "use super::super::engine;"]:
    assert faults({Path("types/head.rs"): wrong}, order), f"the check misses `{wrong}`"
source = ROOT / "src"
sys.exit("\n".join(faults({p.relative_to(source): p.read_text() for p in source.rglob("*.rs")}, order)) or 0)
