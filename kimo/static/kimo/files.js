// Lists a folder of a workload and keeps that list true, and uploads and deletes files.
import { confirmDanger, request, showStatus, sleep, upload, whileVisible } from "./requests.js";

const REFRESH_MS = 4000;
const MAX_NAMES_SHOWN = 5;

const list = document.getElementById("files");
const { url, at, path: folder } = list.dataset;
const cursor = new URLSearchParams(location.search).get("cursor");
const urlOf = (path, more = {}) => `${url}?${new URLSearchParams({ at, path, ...more })}`;
const pathOf = (name) => [folder, ...name.split("/").map(encodeURIComponent)].filter(Boolean).join("/");

async function showFolder() {
  try {
    const response = await request(urlOf(folder, { list: "", ...(cursor && { cursor }) }));
    Idiomorph.morph(list, await response.text(), { morphStyle: "innerHTML" });
  } catch (error) {
    const alert = Object.assign(document.createElement("p"), { className: "kimo-alert", textContent: error.message });
    list.replaceChildren(alert);
  }
}

/** Returns whether the folder has this name. The list may show only one page of it. */
async function exists(name) {
  return request(urlOf(pathOf(name), { list: "" })).then(() => true, (error) => error.status !== 404);
}

async function uploadAll(chosen) {
  const nameOf = (file) => file.webkitRelativePath || file.name;
  const taken = [];
  for (const name of new Set(chosen.map((file) => nameOf(file).split("/")[0]))) {
    if (await exists(name)) taken.push(name);
  }
  const names = taken.slice(0, MAX_NAMES_SHOWN).join(", ") + (taken.length > MAX_NAMES_SHOWN ? " and more" : "");
  const consequence = `This folder has ${names} already. Files with the same name are overwritten, for good.`;
  if (taken.length && !(await confirmDanger("Replace files?", consequence, "Replace"))) return;
  for (const [index, file] of chosen.entries()) {
    const progress = (percent) => showStatus(`Uploading ${nameOf(file)} (${index + 1} of ${chosen.length}): ${percent}%`);
    try {
      await upload(urlOf(pathOf(nameOf(file))), file, progress);
    } catch (error) {
      return showStatus(`Uploaded ${index} of ${chosen.length}. ${nameOf(file)} failed: ${error.message}`);
    }
  }
  showStatus(`Uploaded ${chosen.length} ${chosen.length === 1 ? "file" : "files"}.`);
}

for (const input of document.querySelectorAll("#upload, #upload-folder")) {
  input.oninput = async () => {
    const chosen = [...input.files];
    input.value = "";
    onbeforeunload = (event) => event.preventDefault();
    await uploadAll(chosen);
    onbeforeunload = null;
    await showFolder();
  };
}

list.onclick = async ({ target }) => {
  const { delete: path, name, type } = target.dataset;
  if (!path) return;
  const consequence = type === "folder" ? "The folder and everything in it are removed, for good." : "It is removed, for good.";
  if (!(await confirmDanger(`Delete ${name}?`, consequence, "Delete"))) return;
  await request(urlOf(path), { method: "DELETE" }).then(() => showStatus(`Deleted ${name}.`), (error) => showStatus(error.message));
  await showFolder();
};

list.textContent = "Reading the folder…";
while (true) {
  (await whileVisible()).abort();
  await showFolder();
  await sleep(REFRESH_MS);
}
