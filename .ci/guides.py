"""Builds the programs of the README and the guides as a reader would, and checks what they print.

Usage: guides.py PACKAGE SCRATCH. PACKAGE is the folder of the unpacked crate.
"""

import re
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

package, scratch = map(Path, sys.argv[1:])


def block(page: Path, language: str) -> str:
    """The first code block in this language."""
    return re.search(rf"^```{language}\b.*?\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)[1]


def create(name: str, dependencies: str, program: str) -> Path:
    project = scratch / name
    (project / "src").mkdir(parents=True)
    (project / "src/main.rs").write_text(program)
    patch = f"[patch.crates-io]\ntower-safe-retry.path = '{package}'"
    lints = '[lints.rust]\nwarnings = "deny"'
    manifest = f'[package]\nname = "{name}"\nedition = "2024"\n{lints}\n{patch}\n{dependencies}'
    (project / "Cargo.toml").write_text(manifest)
    # The versions that the crate is tested with.
    shutil.copy(package / "Cargo.lock", project)
    return project


def check(project: Path, expected: str) -> None:
    # The build gives way to the tests that run beside it.
    subprocess.run(["nice", "-n", "19", "cargo", "build", "--quiet"], cwd=project, check=True)
    printed = subprocess.check_output(["cargo", "run", "--quiet"], cwd=project, text=True, timeout=120)
    if printed != expected:
        sys.exit(f"{project.name} has printed:\n{printed}\nand not:\n{expected}")
    print(f"{project.name}: as expected")


class FailsOnce(BaseHTTPRequestHandler):
    statuses = [503, 200]

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["content-length"]))
        self.send_response_only(self.statuses.pop(0))
        self.send_header("content-length", "0")
        self.end_headers()


server = HTTPServer(("127.0.0.1", 0), FailsOnce)
threading.Thread(target=server.serve_forever, daemon=True).start()
readme = package / "README.md"
program = block(readme, "rust").replace("https://example.com", f"http://127.0.0.1:{server.server_port}")
assert "127.0.0.1" in program
project = create("readme", "", program)
for command in map(str.split, block(readme, "sh").splitlines()):
    source = ["--path", str(package)] if "tower-safe-retry" in command else []
    subprocess.run([*command, *source, "--quiet"], cwd=project, check=True)
check(project, "200 OK after 2 attempts\n")

for page in sorted(package.glob("docs/guides/*.md")):
    check(create(f"guide-{page.stem}", block(page, "toml"), block(page, "rust")), block(page, "text"))

WITHOUT_TLS = """[dependencies]
http = "1"
tokio = { version = "1", features = ["full"] }
tonic = "0.14"
tower = { version = "0.5", features = ["util"] }
tower-safe-retry = { version = "0.1", features = ["tonic-0_14"] }
"""
program = Path(__file__).with_name("without_tls.rs").read_text()
check(create("without-tls", WITHOUT_TLS, program), "https is refused\n")
