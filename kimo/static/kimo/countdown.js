// Counts down each element that has data-seconds, from when it first showed.
document.addEventListener("DOMContentLoaded", () => {
  const pad = (number) => String(number).padStart(2, "0");

  function show() {
    for (const timer of document.querySelectorAll("[data-seconds]")) {
      timer.shownAt ??= Date.now();
      const left = Math.round(timer.dataset.seconds - (Date.now() - timer.shownAt) / 1000);
      const clock = `${Math.floor(left / 3600)}:${pad(Math.floor(left / 60) % 60)}:${pad(left % 60)}`;
      timer.textContent = left > 0 ? clock : "time is up";
      timer.style.fontVariantNumeric = "tabular-nums";
      timer.classList.toggle("text-red-600", left <= 60);
    }
  }

  show();
  setInterval(show, 250);
});
