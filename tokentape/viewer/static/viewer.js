// The pages work without this. It shows a token's figures, steps through tokens, and keeps an open session fresh.

const one = (selector) => document.querySelector(selector);
const all = (selector) => [...document.querySelectorAll(selector)];

function pick(token) {
  if (!token?.matches(".tokens > span")) return;
  one(".picked")?.classList.remove("picked");
  token.classList.add("picked");
  one("output").textContent = token.title;
}

function showTheTurnInTheAddress() {
  const id = location.hash.slice(1);
  all("[data-start]").find((reply) => reply.dataset.start === id)?.scrollIntoView({ block: "nearest" });
  pick(document.getElementById(id));
}

addEventListener("hashchange", showTheTurnInTheAddress);
showTheTurnInTheAddress();

addEventListener("mouseover", (event) => pick(event.target));

addEventListener("keydown", (event) => {
  const step = { ArrowRight: "nextElementSibling", ArrowLeft: "previousElementSibling" }[event.key];
  if (!step || event.altKey || event.metaKey || !event.target.matches(".tokens")) return;
  event.preventDefault();
  pick(one(".picked") ? one(".picked")[step] : event.target.firstElementChild);
  one(".picked").scrollIntoView({ block: "nearest" });
});

// What the reader has scrolled, opened, chosen or focused stays so. A pane that was at its end follows the new turns.
function replaceSession(fresh) {
  const atEnd = (pane) => pane.scrollTop > 0 && pane.scrollTop + pane.clientHeight > pane.scrollHeight - 8;
  const scrolls = all(".pane").map((pane) => (atEnd(pane) ? 1e9 : pane.scrollTop));
  const opened = all("details").map((details) => details.open);
  const colour = one("[name=colour]:checked")?.value;
  const focusable = ".session :is(a, summary, input, [tabindex])";
  const focus = all(focusable).indexOf(document.activeElement);
  one(".session").replaceWith(fresh);
  all("details").forEach((details, at) => (details.open = opened[at] ?? false));
  all(".pane").forEach((pane, at) => (pane.scrollTop = scrolls[at] ?? 0));
  all("[name=colour]").forEach((radio) => (radio.checked = radio.value === (colour ?? "mask")));
  all(focusable)[focus]?.focus({ preventScroll: true });
}

async function followTheSession() {
  const text = async (address) => (await fetch(address)).text();
  while (one("[data-stamp]")) {
    await new Promise((resolve) => setTimeout(resolve, 1500));
    try {
      if (document.hidden || (await text(`${location.pathname}/stamp`)) === one("[data-stamp]").dataset.stamp) continue;
      const fresh = new DOMParser().parseFromString(await text(location.href), "text/html").querySelector(".session");
      if (!fresh) return location.reload();
      replaceSession(fresh);
    } catch {
      // The gateway may be restarting.
    }
  }
}

followTheSession();
