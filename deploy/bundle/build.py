"""Builds a bundle that installs with no network: `python deploy/bundle/build.py [OUTPUT_FOLDER]`.

Its wheels are for the Python version and the architecture that build it. EXTRAS=tpm adds that extra.
"""

import hashlib
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
PYTHON = f"python{sys.version_info.major}.{sys.version_info.minor}"


def build(output: Path) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        bundle = Path(scratch, "bundle")
        package = f"{CHECKOUT}[{extras}]" if (extras := os.environ.get("EXTRAS")) else str(CHECKOUT)
        # pip goes along, since many node images have none.
        wheels = ["wheel", "-q", "-c", CHECKOUT / "constraints.txt", "-w", bundle / "wheels", package, "pip"]
        subprocess.run([sys.executable, "-m", "pip", *map(str, wheels)], check=True)
        for name in ("systemd", "docs", "deploy/monitoring"):
            shutil.copytree(CHECKOUT / name, bundle / Path(name).name)
        # The docs and doctor name these by their paths in the checkout.
        shutil.copytree(CHECKOUT / "deploy", bundle / "deploy", ignore=shutil.ignore_patterns("bundle", "Dockerfile*"))
        for name in ("deploy/bundle/install.sh", "deploy/config.example.toml", "LICENSE"):
            shutil.copy(CHECKOUT / name, bundle)
        version = next((bundle / "wheels").glob("nodecred-*")).name.split("-")[1]
        (bundle / "release").write_text(f"version={version}\npython={PYTHON}\nmachine={platform.machine()}\n")

        files = sorted(path for path in bundle.rglob("*") if path.is_file())
        sums = (f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path.relative_to(bundle)}\n" for path in files)
        (bundle / "SHA256SUMS").write_text("".join(sums))
        bundle.rename(Path(scratch, f"nodecred-{version}"))
        name = output.absolute() / f"nodecred-{version}-{PYTHON}-{platform.machine()}"
        return shutil.make_archive(str(name), "gztar", scratch, f"nodecred-{version}", owner="root", group="root")


if __name__ == "__main__":
    print(build(Path(sys.argv[1]) if sys.argv[1:] else CHECKOUT / "dist"))
