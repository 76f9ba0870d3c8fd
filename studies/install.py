"""Install a built wheel, and the last commit, each in a new environment, and run the demo there.

python -m studies.install
"""

import os
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).parents[1].resolve()


def main():
    clean = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    for kind in ("wheel", "git"):
        with tempfile.TemporaryDirectory() as folder:
            venv.create(folder, with_pip=True)

            def run(program, *arguments, folder=folder):
                command = [Path(folder, "bin", program), *arguments]
                subprocess.run(command, cwd=folder, env=clean, check=True)

            source = f"git+{ROOT.as_uri()}"
            if kind == "wheel":
                run("pip", "wheel", "--quiet", "--no-deps", ROOT)
                (source,) = Path(folder).glob("*.whl")
            run("pip", "install", "--quiet", source)
            run("jointfit", "demo", "--quiet", "--out", "fit.nc")
            run("jointfit", "report", "fit.nc", "--out", "report.html")
            print(f"Installed from {kind} on Python {sys.version.split()[0]}: fine.")


if __name__ == "__main__":
    main()
