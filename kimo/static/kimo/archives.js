// Uploads a form's archive and waits for its build. Only then is the form sent, with a receipt in its place.
import { setBusy, showError } from "./controls.js";
import { request, sleep, upload } from "./requests.js";

const POLL_MS = 1000;

async function uploadAndBuild(form, input) {
  const progress = form.querySelector("[data-progress]");
  const valueOf = (name) => form.elements[name]?.value ?? "";
  const query = new URLSearchParams({
    organization: input.dataset.organization ?? valueOf("organization"),
    filename: input.files[0].name,
    name: form.elements.project ? "" : valueOf("name"), // Beside a project, it is the environment's name.
    command: valueOf("app_command"),
    ...(valueOf("app_port") && { port: valueOf("app_port") }),
  });
  const showPercent = (percent) => (progress.textContent = `Uploading: ${percent}%`);
  const { receipt, build } = await upload(`${input.dataset.archive}?${query}`, input.files[0], showPercent);
  while (form.isConnected) {
    const { state, reason, page } = await (await request(build)).json();
    const link = Object.assign(document.createElement("a"), { href: page, target: "_blank", textContent: "Build log" });
    progress.replaceChildren(state === "building" ? `Building. Keep this page open. ${reason}. ` : "", link);
    if (state === "failed") throw new Error(`The build failed. ${reason}`);
    if (state !== "building") break;
    await sleep(POLL_MS);
  }
  return receipt;
}

async function submitWithArchive(event) {
  const form = event.target;
  const input = form.querySelector("[data-archive]");
  if (!input?.files.length) return;
  event.preventDefault();
  event.stopPropagation();
  if (form.ariaBusy === "true") return;
  setBusy(form, true);
  try {
    form.elements.archive.value = await uploadAndBuild(form, input);
    input.value = "";
    if (form.isConnected) form.requestSubmit();
  } catch (error) {
    showError(form, error.message);
    setBusy(form, false);
  }
}

// This listens on the way down to the form, so that it comes before htmx and the browser.
document.addEventListener("submit", submitWithArchive, { capture: true });
