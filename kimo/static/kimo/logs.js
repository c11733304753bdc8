// Follows a workload's log.
import { NO_ANSWER, RequestError, nextEvent, readChunks, request, showStatus, sleep, whileVisible } from "./requests.js";

const MAX_CHARACTERS = 2_000_000;
const RETRY_MS = 2000;
const COLOUR_CODES = /\x1b\[[0-9;?]*[A-Za-z]/g;

const log = document.getElementById("log");
const readState = () => document.getElementById("workload-state").dataset.state;
let characters = 0;

function append(text) {
  const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  const plain = text.replace(COLOUR_CODES, "");
  log.append(plain);
  for (characters += plain.length; characters > MAX_CHARACTERS; log.firstChild.remove()) {
    characters -= log.firstChild.length;
  }
  if (isAtEnd) log.scrollTop = log.scrollHeight;
}

/** Shows the log until it ends. Each connection starts with the last lines, which replace those shown. */
async function follow(signal) {
  const response = await request(log.dataset.url, { signal });
  const decoder = new TextDecoder();
  let isFirst = true;
  showStatus("Following");
  for await (const chunk of readChunks(response)) {
    if (isFirst) log.replaceChildren();
    if (isFirst) characters = 0;
    isFirst = false;
    append(decoder.decode(chunk, { stream: true }));
  }
}

while (true) {
  const visible = await whileVisible();
  try {
    await follow(visible.signal);
    showStatus("The log has ended");
    for (const state = readState(); state === readState(); ) await nextEvent("kimo:updated");
  } catch (error) {
    if (visible.signal.aborted) continue;
    showStatus(`${error instanceof RequestError ? error.message : NO_ANSWER} Trying again.`);
    await sleep(RETRY_MS);
  }
  visible.abort();
}
