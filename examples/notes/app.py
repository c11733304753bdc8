"""The demo: notes that are kept in the workspace, and so outlive the pod."""

import html
import os
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs

NOTES = Path("notes.txt")
MOST_NOTES = 200
STARTED = time.monotonic()
PAGE = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,"><title>Notes</title>
<style>
  :root {{ color-scheme: light dark; font: 16px/1.5 system-ui, sans-serif }}
  body {{ max-width: 36rem; margin: 15vh auto; padding: 0 1rem; overflow-wrap: anywhere }}
  form {{ display: flex; gap: .5rem }}
  input {{ flex: 1 }}
  input, button {{ font: inherit; padding: .4rem .8rem }}
</style>
<h1>Notes</h1>
<p>This pod has run for {age} s. Write a note and leave the page alone for a minute: Kimo deletes the pod.
Reload, and a new pod has your note.</p>
<form method="post">
  <input name="note" aria-label="Note" maxlength="500" required autofocus><button>Save</button>
</form>
<ul>{notes}</ul>
"""


def read_notes() -> list[str]:
    return NOTES.read_text("utf-8").splitlines()[-MOST_NOTES:] if NOTES.exists() else []


class Notes(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        notes = "".join(f"<li>{html.escape(note)}</li>" for note in reversed(read_notes()))
        page = PAGE.format(age=int(time.monotonic() - STARTED), notes=notes)
        self.answer(200, {"Content-Type": "text/html; charset=utf-8"}, page.encode())

    def do_POST(self) -> None:
        form = self.rfile.read(min(int(self.headers.get("Content-Length", 0)), 8192))
        if note := " ".join(parse_qs(form.decode(errors="replace")).get("note", [""])[0].split()):
            with NOTES.open("a", encoding="utf-8") as notes:
                print(note, file=notes)
        self.answer(303, {"Location": "/"})

    def answer(self, status: int, headers: dict[str, str], body: bytes = b"") -> None:
        self.send_response(status)
        for name, value in {**headers, "Cache-Control": "no-store", "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)


if __name__ == "__main__":
    ThreadingHTTPServer.request_queue_size = 128
    ThreadingHTTPServer((os.environ["HOST"], int(os.environ["PORT"])), Notes).serve_forever()
