"""Fails if a link is broken in the Markdown pages, or in the rustdoc whose folder is given."""

import re
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def anchors(page: Path) -> set[str]:
    text = page.read_text()
    if page.suffix == ".html":
        return set(re.findall(r' id="([^"]+)"', text))
    headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page: Path) -> list[str]:
    text = page.read_text()
    if page.suffix == ".html":
        # The links of our own text, not those that rustdoc adds around it.
        blocks = re.findall(r'<div class="docblock">(.*?)</details>', text, re.DOTALL)
        found = [link for block in blocks for link in re.findall(r'(?:href|src)="([^"]+)"', block)]
        return [link for link in found if "/src/" not in link]
    text = re.sub(r"```.*?```", "", text, flags=re.DOTALL)
    defined = dict(re.findall(r"^\[(.+?)\]: (\S+)", text, re.MULTILINE))
    used = [defined.get(label, f"undefined {label}") for label in re.findall(r"\]\[(.+?)\]", text)]
    return used + re.findall(r"\]\((.+?)\)", text)


def is_broken(page: Path, link: str) -> bool:
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return not target.exists() or (anchor != "" and anchor not in anchors(target))


rustdoc = Path(sys.argv[1])
pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), rustdoc / "index.html"]
pages += rustdoc.glob("manual/**/index.html")
broken = [f"{p}: {link}" for p in pages for link in links(p) if "://" not in link and is_broken(p, link)]
sys.exit("\n".join(broken) or 0)
