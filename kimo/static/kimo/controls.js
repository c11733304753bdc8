// The behaviour of dialogs, forms, menus and the selection of rows.

const modal = document.getElementById("modal");
const NO_ANSWER = "Kimo did not answer, so this may not have been done. It is safe to try again: it acts only once.";

htmx.config.timeout = 60_000;
// Or for a moment a new dialog would be a plain form, which the browser could send itself.
htmx.config.defaultSettleDelay = 0;

/** Shows a message in the form that holds `element`, or else at the top of the page. */
export function showError(element, text) {
  let place = element.closest("form")?.querySelector("[data-request-error]");
  if (!place) {
    place = Object.assign(document.createElement("p"), { className: "kimo-alert" });
    document.getElementById("messages").replaceChildren(place);
  }
  place.textContent = text;
  place.hidden = false;
  place.scrollIntoView({ block: "nearest" });
}

export function setBusy(form, isBusy) {
  form.ariaBusy = isBusy;
  for (const button of form.querySelectorAll("button:not([type=button])")) button.disabled = isBusy;
}

function closeMenus(except) {
  for (const menu of document.querySelectorAll(".kimo-menu[open]")) {
    if (menu === except) continue;
    if (menu.contains(document.activeElement)) menu.querySelector("summary").focus();
    menu.open = false;
  }
}

function focusFirstError(root) {
  root.querySelector("[aria-invalid=true]")?.focus();
}

document.addEventListener("htmx:afterSwap", () => {
  if (!modal.querySelector("#dialog")) return;
  closeMenus();
  if (!modal.open) modal.showModal();
  else if (!modal.contains(document.activeElement)) modal.querySelector("[data-close]").focus();
  focusFirstError(modal);
});

// A closed dialog may hold a secret.
modal.addEventListener("close", () => modal.open || modal.firstElementChild.replaceChildren());

document.addEventListener("htmx:beforeRequest", ({ detail }) => detail.elt.id === "dialog" && setBusy(detail.elt, true));

document.addEventListener("htmx:afterRequest", ({ detail: { elt, xhr, successful } }) => {
  const isLeaving = xhr.getResponseHeader("HX-Redirect") || xhr.getResponseHeader("HX-Refresh");
  if (successful || isLeaving || (elt.id === "organization" && xhr.status === 0 && navigator.onLine)) return;
  const refused = { 403: "Kimo refused this. Reload the page, and try again.", 413: "This is too large." };
  const status = xhr.status ? `Kimo could not do this (error ${xhr.status}). It is safe to try again.` : "";
  const isForm = elt.id === "dialog";
  showError(elt, refused[xhr.status] || status || (isForm ? NO_ANSWER : "Kimo does not answer. Nothing was done."));
  if (isForm) {
    setBusy(elt, false);
    elt.querySelector("button[hidden]")?.removeAttribute("hidden");
  }
});

document.addEventListener("submit", (event) => {
  if (event.target.matches("[data-once]") && !event.defaultPrevented) setBusy(event.target, true);
});

// Unfold takes each file input for its own widget, and would write the file's name into a text field nearby.
document.addEventListener("change", (event) => event.target.type === "file" && event.stopPropagation(), { capture: true });

// The Back button can bring a page back as it was left.
addEventListener("pageshow", ({ persisted }) => persisted && location.reload());

document.addEventListener("click", ({ target }) => {
  if (target.closest("[data-close]")) modal.close();
  if (target.id === "select-all") {
    for (const box of document.querySelectorAll("[name=selected]")) box.checked = target.checked;
  }
  closeMenus(target.closest(".kimo-menu"));
});

document.addEventListener("keydown", ({ key }) => key === "Escape" && closeMenus());

const [links, current] = ["", " [aria-current]"].map((part) => document.querySelector(`#nav-sidebar-apps${part}`));
// `scrollIntoView` would also move the place at which the Tab key starts.
if (current) links.scrollTop = current.offsetTop + 4 * current.offsetHeight - links.offsetTop - links.clientHeight;

focusFirstError(document);
