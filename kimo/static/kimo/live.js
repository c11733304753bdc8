// Keeps a page true. It fetches the page again, and updates each element that has `data-live` in place.
// When that fails, it says so at the top of the page, with the time of what is still shown.

const SHORTEST_DELAY_MS = 1000;
const LONGEST_DELAY_MS = 5000;
const TIMEOUT_MS = 10_000;
// A page that takes the server long to make is fetched less often.
const IDLE_TIME_PER_FETCH_TIME = 8;

const banner = document.getElementById("connection");
let delay = SHORTEST_DELAY_MS;
let updatedAt = new Date();
let lastText = "";
let timer;

function liveParts(root) {
  return [...root.querySelectorAll("[data-live][id]")];
}

function report(problem) {
  banner.hidden = !problem;
  const text = problem ? `${problem} This page shows the state at ${updatedAt.toISOString().slice(11, 19)} UTC.` : "";
  if (banner.textContent !== text) banner.textContent = text;
}

function update(page) {
  // What the user has opened or ticked is theirs, and not the server's.
  const callbacks = { beforeAttributeUpdated: (name) => !["open", "checked"].includes(name) };
  for (const part of liveParts(document)) {
    const fresh = page.getElementById(part.id);
    if (!fresh) continue;
    Idiomorph.morph(part, fresh, { callbacks });
    htmx.process(part);
  }
  for (const timer of document.querySelectorAll("[data-seconds]")) timer.shownAt = Date.now();
  showCountdowns();
  document.dispatchEvent(new Event("kimo:updated"));
}

/** Fetches the page and updates it. Returns a sentence that says what went wrong, or "". */
async function fetchAndUpdate() {
  const options = { headers: { "Kimo-Refresh": "true" }, redirect: "manual", signal: AbortSignal.timeout(TIMEOUT_MS) };
  const response = await fetch(location.href, options);
  if (response.type === "opaqueredirect") return "You are no longer logged in. Reload the page to log in.";
  if ([403, 404].includes(response.status)) return "This has been deleted, or you have lost access to it.";
  if (!response.ok) return "Kimo does not answer.";
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const text = liveParts(page).map((part) => part.textContent).join();
  delay = text === lastText ? Math.min(delay * 1.25, LONGEST_DELAY_MS) : SHORTEST_DELAY_MS;
  lastText = text;
  updatedAt = new Date();
  update(page);
  return "";
}

async function refresh() {
  const startedAt = performance.now();
  if (!document.hidden) report(await fetchAndUpdate().catch(() => "Kimo does not answer."));
  const pause = Math.min((performance.now() - startedAt) * IDLE_TIME_PER_FETCH_TIME, 2 * LONGEST_DELAY_MS);
  clearTimeout(timer);
  timer = setTimeout(refresh, Math.max(delay, pause));
}

/** Counts down each element that has `data-seconds`, from when the server last gave that number. */
function showCountdowns() {
  const pad = (number) => String(number).padStart(2, "0");
  for (const timer of document.querySelectorAll("[data-seconds]")) {
    timer.shownAt ??= Date.now();
    const left = Math.round(timer.dataset.seconds - (Date.now() - timer.shownAt) / 1000);
    const clock = `${Math.floor(left / 3600)}:${pad(Math.floor(left / 60) % 60)}:${pad(left % 60)}`;
    timer.textContent = left > 0 ? clock : "time is up";
    timer.classList.toggle("urgent", left <= 60);
  }
}

// A form's page has only the outages to update, which is not worth a request every few seconds.
if (liveParts(document).some((part) => part.id !== "outages")) {
  timer = setTimeout(refresh, delay);
  document.addEventListener("visibilitychange", refresh);
  showCountdowns();
  setInterval(showCountdowns, 250);
}
