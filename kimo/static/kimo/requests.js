// What the scripts of logs, terminals, files and archives share: calls to Kimo, and asking to confirm.

export const NO_ANSWER = "Kimo does not answer.";

export class RequestError extends Error {
  /** `status` is that of the response, or 0 if there was none. */
  constructor(status, text = "") {
    super(explain(status, text));
    this.status = status;
  }

  get isTemporary() {
    return this.status === 0 || this.status >= 500;
  }
}

function explain(status, text) {
  try {
    return JSON.parse(text).error.message;
  } catch {
    if (status === 401) return "You are no longer logged in.";
    return [403, 404].includes(status) ? "This has been deleted, or you have lost access to it." : NO_ANSWER;
  }
}

function csrfToken() {
  return document.querySelector("[name=csrfmiddlewaretoken]").value;
}

/** Returns the response if it is a success, and otherwise throws a RequestError. */
export async function request(url, options = {}) {
  const headers = { "X-CSRFToken": csrfToken() };
  const response = await fetch(url, { ...options, headers, redirect: "manual" }).catch(() => null);
  if (!response) throw new RequestError(0);
  if (response.type === "opaqueredirect") throw new RequestError(401);
  if (!response.ok) throw new RequestError(response.status, await response.text());
  return response;
}

/** Sends a file with PUT, and returns the JSON answer. `fetch` cannot report an upload's progress. */
export function upload(url, file, onProgress) {
  return new Promise((resolve, reject) => {
    const call = new XMLHttpRequest();
    call.open("PUT", url);
    call.setRequestHeader("X-CSRFToken", csrfToken());
    call.setRequestHeader("Content-Type", "application/octet-stream");
    call.upload.onprogress = ({ loaded, total }) => onProgress(Math.floor((100 * loaded) / (total || 1)));
    call.onloadend = () => {
      if (call.responseURL && new URL(call.responseURL).pathname !== new URL(url, location).pathname) {
        reject(new RequestError(401));
      } else if (call.status === 200) resolve(JSON.parse(call.responseText));
      else reject(new RequestError(call.status, call.responseText));
    };
    call.send(file);
  });
}

/** Yields each piece of a response's body as it arrives. */
export async function* readChunks(response) {
  const reader = response.body.getReader();
  for (let part = await reader.read(); !part.done; part = await reader.read()) yield part.value;
}

export function sleep(milliseconds) {
  return new Promise((resolve) => setTimeout(resolve, milliseconds));
}

export function nextEvent(name) {
  return new Promise((resolve) => document.addEventListener(name, resolve, { once: true }));
}

/**
 * Waits until the page is visible, and returns a controller that aborts when it is hidden again.
 * A browser has only a few connections to a host, so a hidden page must not hold a stream.
 */
export async function whileVisible() {
  while (document.hidden) await nextEvent("visibilitychange");
  const controller = new AbortController();
  document.addEventListener("visibilitychange", () => controller.abort(), { signal: controller.signal });
  return controller;
}

export function showStatus(text) {
  const status = document.getElementById("stream-status");
  if (status.textContent !== text) status.textContent = text;
}

/** Asks in a dialog whether to destroy something, and returns the answer. */
export function confirmDanger(title, consequence, label) {
  const dialog = document.getElementById("confirm");
  dialog.querySelector("h2").textContent = title;
  dialog.querySelector("p").textContent = consequence;
  dialog.querySelector("[value=yes]").textContent = label;
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => dialog.addEventListener("close", () => resolve(dialog.returnValue === "yes"), { once: true }));
}
