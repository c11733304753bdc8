// A terminal in a workload, drawn by xterm.js. Output comes as a stream, and keys go as one request at a time.
import { FitAddon } from "./vendor/xterm/addon-fit.mjs";
import { Terminal } from "./vendor/xterm/xterm.mjs";
import { NO_ANSWER, RequestError, confirmDanger, readChunks, request, showStatus, sleep, whileVisible } from "./requests.js";

const RETRY_MS = 1000;
const TRIES_TO_SEND = 5;
const TRIES_TO_OPEN = 4;
const MAX_BYTES_A_REQUEST = 32_768;

const element = document.getElementById("terminal");
const [openButton, closeButton] = ["open-terminal", "close-terminal"].map((id) => document.getElementById(id));
const listUrl = element.dataset.url;
const fit = new FitAddon();
const screen = new Terminal({ fontSize: 13, fontFamily: "ui-monospace, monospace", scrollback: 5000, theme: { background: "#0b1020" } });

/** The terminal that is shown: its URL, the keys not yet sent, and whether old output is being drawn. */
let current = null;

/** Posts the fields. A retry has the same token, so that the workload acts on them only once. */
async function post(url, fields, tries) {
  const submission = crypto.getRandomValues(new BigUint64Array(2)).join("-");
  for (let left = tries - 1; ; left--) {
    try {
      return await request(url, { method: "POST", body: new URLSearchParams({ ...fields, submission }) });
    } catch (error) {
      if (!error.isTemporary || !left) throw error;
      await sleep(RETRY_MS);
    }
  }
}

async function type(bytes) {
  const terminal = current;
  // Old output may hold questions to the terminal, whose answers must not be typed a second time.
  if (!terminal || (terminal.isReplaying && bytes[0] === 0x1b)) return;
  terminal.unsent = terminal.unsent.concat(bytes);
  if (terminal.isSending) return;
  terminal.isSending = true;
  try {
    while (terminal.unsent.length) {
      const base64 = btoa(String.fromCharCode(...terminal.unsent.splice(0, MAX_BYTES_A_REQUEST)));
      await post(terminal.url, { base64 }, TRIES_TO_SEND);
    }
  } catch (error) {
    terminal.unsent = [];
    showStatus(`${error.message} What you last typed may not have arrived.`);
  }
  terminal.isSending = false;
}

function sendSize() {
  if (current) post(current.url, { cols: screen.cols, rows: screen.rows }, TRIES_TO_SEND).catch(() => {});
}

/** Draws the terminal's output until it ends or another is shown. After a break it goes on where it was. */
async function follow(terminal, oldBytes) {
  let offset = 0;
  while (terminal === current) {
    terminal.reading = await whileVisible();
    try {
      const response = await request(`${terminal.url}?follow=true&offset=${offset}`, { signal: terminal.reading.signal });
      offset = Number(response.headers.get("Kimo-Offset"));
      showStatus("Connected");
      for await (const chunk of readChunks(response)) {
        if (terminal !== current) return;
        offset += chunk.length;
        await new Promise((resolve) => screen.write(chunk, resolve));
        terminal.isReplaying = offset < oldBytes;
      }
      return detach("The terminal has ended.");
    } catch (error) {
      if (terminal.reading.signal.aborted) continue;
      if (error instanceof RequestError && !error.isTemporary) return detach(`The terminal has ended. ${error.message}`);
      showStatus(`${error instanceof RequestError ? error.message : NO_ANSWER} Trying again.`);
      await sleep(RETRY_MS);
    }
  }
}

function attach({ id, output_bytes: oldBytes }) {
  current?.reading?.abort();
  current = { id, url: `${listUrl}${id}/`, unsent: [], isReplaying: oldBytes > 0 };
  history.replaceState(null, "", `#${id}`);
  closeButton.hidden = false;
  screen.reset();
  screen.focus();
  sendSize();
  follow(current, oldBytes);
  showTerminals();
}

function detach(reason) {
  current?.reading?.abort();
  current = null;
  closeButton.hidden = true;
  showStatus(reason);
  showTerminals();
}

/** Shows a button for each terminal that runs, and returns those terminals. Others may have opened them. */
async function showTerminals() {
  const { results } = await request(listUrl).then((response) => response.json(), () => ({ results: [] }));
  const running = results.filter((each) => each.exit_code === null).reverse();
  const buttons = running.map((each, index) => {
    const button = Object.assign(document.createElement("button"), { textContent: `Terminal ${index + 1}` });
    if (each.id === current?.id) button.ariaCurrent = "true";
    button.onclick = async () => attach((await showTerminals()).find(({ id }) => id === each.id) ?? each);
    return button;
  });
  document.getElementById("terminals").replaceChildren(...buttons);
  return running;
}

openButton.onclick = async () => {
  openButton.disabled = true;
  showStatus("Opening");
  try {
    const response = await post(listUrl, { cols: screen.cols, rows: screen.rows }, TRIES_TO_OPEN);
    attach({ ...(await response.json()), output_bytes: 0 });
  } catch (error) {
    showStatus(error.message);
  }
  openButton.disabled = false;
};

closeButton.onclick = async () => {
  const { url } = current;
  if (!(await confirmDanger("End this terminal?", "Its shell is killed, with every process that it has started.", "End"))) return;
  await request(url, { method: "DELETE" }).then(() => detach("The terminal has ended."), (error) => showStatus(error.message));
};

screen.loadAddon(fit);
screen.open(element);
screen.onData((text) => type([...new TextEncoder().encode(text)]));
screen.onBinary((text) => type([...text].map((character) => character.charCodeAt(0))));
screen.onResize(sendSize);
// A terminal needs Tab and Escape for itself, so another key leads out of it.
screen.attachCustomKeyEventHandler((event) => {
  if (event.ctrlKey && event.key === ".") openButton.focus();
  return current !== null && !(event.ctrlKey && event.key === ".");
});
fit.fit();
new ResizeObserver(() => fit.fit()).observe(element);

const earlier = (await showTerminals()).find(({ id }) => `#${id}` === location.hash);
if (earlier && !current) attach(earlier);
