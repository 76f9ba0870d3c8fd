"""Install a built wheel, and the last commit, each in a new environment, and serve the demo there.

python -m studies.install
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import venv
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

ROOT = Path(__file__).parents[1].resolve()


def serve(folder, environment):
    """The page, its script, and the API's own example."""
    command = [Path(folder, "bin", "jointfit"), "serve", "fit.nc", "--port", "0"]
    with subprocess.Popen(
        command, cwd=folder, env=environment, stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            address = re.search(r"http://\S+/", server.stderr.readline())[0]
            fetch = build_opener(ProxyHandler({})).open
            assert b"Risk calculator" in fetch(address).read()
            assert b"calculate" in fetch(f"{address}page.js").read()
            schemas = json.load(fetch(f"{address}openapi.json"))["components"]["schemas"]
            body = json.dumps(schemas["Question"]["examples"][0]).encode()
            request = Request(f"{address}predict", body, {"content-type": "application/json"})
            assert 0 < json.load(fetch(request))["risks"][0]["risk"] < 1
        finally:
            server.terminate()


def main():
    clean = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    for kind in ("wheel", "git"):
        with tempfile.TemporaryDirectory() as folder:
            venv.create(folder, with_pip=True)

            def run(program, *arguments, folder=folder):
                command = [Path(folder, "bin", program), *arguments]
                subprocess.run(command, cwd=folder, env=clean, check=True)

            source = f"git+file://localhost{ROOT.as_posix()}"  # older pips need the host
            if kind == "wheel":
                run("pip", "wheel", "--quiet", "--no-deps", ROOT)
                (source,) = Path(folder).glob("*.whl")
                source = source.as_uri()
            run("pip", "install", "--quiet", f"jointfit[serve] @ {source}")
            run("jointfit", "demo", "--quiet", "--out", "fit.nc")
            run("jointfit", "report", "fit.nc", "--out", "report.html")
            serve(folder, clean)
            print(f"Installed from {kind} on Python {sys.version.split()[0]}: fine.")


if __name__ == "__main__":
    main()
