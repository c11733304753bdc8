"""A package index for pip and npm, which serves the wheels and tarballs that tests put in its folder."""

import io
import json
import re
import subprocess
import tarfile
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from kimo.stack import programs


def canonical(name):
    return re.sub(r"[-_.]+", "-", name).lower()


class Handler(SimpleHTTPRequestHandler):
    def do_GET(self):
        kind, _, name = self.path.strip("/").partition("/")
        if kind == "simple":
            wheels = Path(self.directory).glob("*.whl")
            names = [each.name for each in wheels if canonical(each.name.split("-")[0]) == name]
            self.answer("text/html", "".join(f'<a href="/{each}">{each}</a>' for each in names))
        elif kind == "npm":
            dist = {"tarball": f"http://{self.headers['Host']}/{name}.tgz"}
            versions = {"1.0.0": {"name": name, "version": "1.0.0", "bin": {name: "cli.js"}, "dist": dist}}
            self.answer(
                "application/json", json.dumps({"dist-tags": {"latest": "1.0.0"}, "versions": versions})
            )
        else:
            super().do_GET()

    def answer(self, content_type, text):
        self.send_response(200)
        self.send_header("Content-Type", content_type)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


class PackageIndex(ThreadingHTTPServer):
    """Serves `greet` for pip and `greet-js` for npm. Each installs a program of the same name."""

    def __init__(self, folder, address=("127.0.0.1", 0)):
        super().__init__(address, partial(Handler, directory=folder))
        self.folder, origin = Path(folder), "http://{}:{}".format(*self.server_address)
        self.environ = {"PIP_INDEX_URL": f"{origin}/simple", "NPM_CONFIG_REGISTRY": f"{origin}/npm/"}
        write_wheel(self.folder), write_tarball(self.folder)
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def add(self, *requirements):
        """Download real packages for the Python of local pods, which then install them from here."""
        pip = [programs.fetch("python=3.13", "pip") / "python3", "-m", "pip"]
        subprocess.run([*pip, "download", "--quiet", *requirements, "--dest", self.folder], check=True)

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


def write_wheel(folder):
    files = {
        "greet.py": "def main(): print('hello from pip')",
        "greet-1.0.dist-info/METADATA": "Metadata-Version: 2.1\nName: greet\nVersion: 1.0\n",
        "greet-1.0.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "greet-1.0.dist-info/entry_points.txt": "[console_scripts]\ngreet = greet:main\n",
        "greet-1.0.dist-info/RECORD": "",
    }
    with zipfile.ZipFile(path := folder / "greet-1.0-py3-none-any.whl", "w") as wheel:
        for name, text in files.items():
            wheel.writestr(name, text)
    return path


def write_tarball(folder):
    files = {
        "package.json": json.dumps({"name": "greet-js", "version": "1.0.0", "bin": {"greet-js": "cli.js"}}),
        "cli.js": "#!/usr/bin/env node\nconsole.log('hello from npm')",
    }
    with tarfile.open(path := folder / "greet-js.tgz", "w:gz") as archive:
        for name, text in files.items():
            (entry := tarfile.TarInfo(f"package/{name}")).size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))
    return path
