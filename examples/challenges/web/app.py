"""A web challenge: the search puts what it is given straight into SQL."""

import html
import os
import sqlite3
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

BOOKS = [("A Field Guide to Moss", "A1"), ("Knots for Sailors", "B4"), ("The Joy of Indexes", "C2")]
PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8"><meta name="viewport" content="width=device-width"><link rel="icon" href="data:,">
<title>The Library</title>
<style>
  :root {{ color-scheme: light dark; font: 18px/1.6 system-ui, sans-serif; }}
  body {{ max-width: 36rem; margin: 4rem auto; padding: 0 1rem; }}
  input, button {{ font: inherit; padding: .3rem .7rem; }}
</style>
<h1>The Library</h1>
<p>Search the open shelves. One book is restricted, and its shelf mark is the flag.</p>
<form><input name="q" aria-label="Title" value="{query}" autofocus> <button>Search</button></form>
<ul>{results}</ul>
"""


def search(query: str) -> list[str]:
    with closing(sqlite3.connect(":memory:")) as library:
        library.execute("CREATE TABLE books (title, shelf, restricted)")
        library.executemany("INSERT INTO books VALUES (?, ?, 0)", BOOKS)
        library.execute("INSERT INTO books VALUES ('The Forbidden Book', ?, 1)", [os.environ["FLAG"]])
        try:
            sql = f"SELECT title, shelf FROM books WHERE restricted = 0 AND title LIKE '%{query}%'"
            return [f"{title}: shelf {shelf}" for title, shelf in library.execute(sql).fetchmany(20)]
        except (sqlite3.Error, ValueError) as error:
            return [f"The catalogue complains: {error}"]


class Library(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        query = parse_qs(urlsplit(self.path).query).get("q", [""])[0]
        results = "".join(f"<li>{html.escape(line)}" for line in search(query) or ["Nothing found."])
        body = PAGE.format(query=html.escape(query), results=results).encode()
        self.send_response(200)
        self.send_header("Content-Type", "text/html; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


ThreadingHTTPServer((os.environ["HOST"], int(os.environ["PORT"])), Library).serve_forever()
