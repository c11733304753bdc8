"""A TCP challenge: the shop never asks whether an amount is positive."""

import os
from contextlib import suppress
from pathlib import Path
from socketserver import StreamRequestHandler, ThreadingTCPServer

PRICES = {"apple": 2, "flag": 1000}


class Shop(StreamRequestHandler):
    timeout = 120

    def handle(self) -> None:
        self.coins = 10
        with suppress(OSError):
            self.say(f"Welcome to the shop. Prices: {PRICES}. Order as: 3 apple")
            while line := self.rfile.readline(100):
                self.say(self.sell(line.decode(errors="replace").lower().split()))

    def sell(self, order: list[str]) -> str:
        try:
            amount, item = order
            cost = int(amount) * PRICES[item]
        except (ValueError, KeyError):
            return "We do not have that."
        if cost > self.coins or (item == "flag" and cost <= 0):
            return "You cannot afford that."
        self.coins -= cost
        return Path(os.environ["FLAG_FILE"]).read_text().strip() if item == "flag" else "Enjoy."

    def say(self, text: str) -> None:
        self.wfile.write(f"{text}\nYou have {self.coins} coins.\n> ".encode())


ThreadingTCPServer.allow_reuse_address = ThreadingTCPServer.daemon_threads = True
ThreadingTCPServer((os.environ["HOST"], int(os.environ["PORT"])), Shop).serve_forever()
