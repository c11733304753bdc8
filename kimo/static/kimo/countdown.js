// Counts down each element that has data-seconds, from when the page was loaded.
document.addEventListener("DOMContentLoaded", () => {
  const loadedAt = Date.now();
  const pad = (number) => String(number).padStart(2, "0");

  function show() {
    for (const timer of document.querySelectorAll("[data-seconds]")) {
      const left = Math.round(timer.dataset.seconds - (Date.now() - loadedAt) / 1000);
      const clock = `${Math.floor(left / 3600)}:${pad(Math.floor(left / 60) % 60)}:${pad(left % 60)}`;
      timer.textContent = left > 0 ? clock : "time is up";
      timer.style.fontVariantNumeric = "tabular-nums";
      timer.classList.toggle("text-red-600", left <= 60);
    }
  }

  show();
  setInterval(show, 250);
});
