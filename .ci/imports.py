"""Checks the layout of the library.

It fails if a module imports from one that is listed after it in docs/code.md, if a file outside `rt`
uses tokio's timers or tasks, or if a folder has too many files.
"""

import re
import sys
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parent.parent
# These only export, document or test what the others define.
OUTSIDE = {"lib", "grpc", "manual", "test_util", "testing"}
MOST_FILES = 20
RUNTIME = re.compile(r"\btokio::(?:spawn\b|runtime\b|task::|time::(?!error)|\{)")
# It serves real sockets to a user's test.
MOCK_SERVER = Path("adapters/reqwest/mock.rs")


def module_order() -> list[str]:
    table = (ROOT / "docs/code.md").read_text().split("## Modules")[1].split("\n## ")[0]
    cells = re.findall(r"^\| (`.*?) \|", table, re.MULTILINE)
    return [name for cell in cells for name in re.findall(r"`(\w+)/?`", cell)]


def code_of(text: str) -> str:
    """Without comments and unit tests."""
    return re.sub(r"//.*", "", text.split("#[cfg(test)]\nmod tests")[0])


def imported(path: Path, code: str) -> set[str]:
    """The top-level names that the code of a file uses."""
    depth = len(path.parts) - (path.name == "mod.rs")
    to_root = "|".join([r"\bcrate::", r"\b" + "super::" * depth])
    return set(re.findall(rf"(?:{to_root})(\w+|\{{|\*)", code))


def faults(files: dict[Path, str], order: list[str]) -> list[str]:
    folders = Counter(path.parent for path in files)
    found = [f"src/{name} has {count} files" for name, count in folders.items() if count > MOST_FILES]
    for path, text in files.items():
        module = path.parts[0].removesuffix(".rs")
        if module in OUTSIDE or path.name == "tests.rs":
            continue
        if module not in order:
            found.append(f"src/{path}: docs/code.md does not list {module}")
            continue
        code = code_of(text)
        allowed = set(order[: order.index(module) + 1])
        found += [f"src/{path} imports {name}" for name in sorted(imported(path, code) - allowed)]
        if module != "rt" and path != MOCK_SERVER and RUNTIME.search(code):
            found.append(f"src/{path} uses tokio's timers or tasks, and not those of `rt`")
    return found


order = module_order()
for wrong in ["use crate::call::Call;", "crate::Policy::new()", "use super::super::call;", "tokio::spawn(x)"]:
    assert faults({Path("types/head.rs"): wrong}, order), f"the check misses `{wrong}`"
assert faults({Path(f"types/{number}.rs"): "" for number in range(MOST_FILES + 1)}, order)
source = ROOT / "src"
sys.exit("\n".join(faults({p.relative_to(source): p.read_text() for p in source.rglob("*.rs")}, order)) or 0)
