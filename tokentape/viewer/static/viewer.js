// The pages work without this. It shows a token's figures, keeps the reader's place, and keeps an open session fresh.

const one = (selector) => document.querySelector(selector);
const all = (selector) => [...document.querySelectorAll(selector)];
const byId = (id) => document.getElementById(id);

// Tokens

function pick(token) {
  if (!token?.matches(".tokens > span")) return;
  one(".picked")?.classList.remove("picked");
  token.classList.add("picked");
  one("output").textContent = token.title;
}

addEventListener("mousemove", (event) => pick(event.target));

addEventListener("keydown", (event) => {
  const step = { ArrowRight: "nextElementSibling", ArrowLeft: "previousElementSibling" }[event.key];
  if (!step || event.altKey || event.metaKey || !event.target.matches(".tokens")) return;
  event.preventDefault();
  pick(one(".picked") ? one(".picked")[step] : event.target.firstElementChild);
  one(".picked").scrollIntoView({ block: "nearest" });
});

// The address

function withParameter(address, name, value) {
  const changed = new URL(address);
  if (value === null) changed.searchParams.delete(name);
  else changed.searchParams.set(name, value);
  return changed;
}

function setInTheAddress(name, value) {
  history.replaceState(null, "", withParameter(location.href, name, value));
}

function showColour(colour) {
  byId(`colour-${colour}`).checked = true;
  const value = colour === "mask" ? null : colour;
  setInTheAddress("colour", value);
  for (const link of all(".session a[href^='?']")) {
    link.setAttribute("href", withParameter(link.href, "colour", value).search);
  }
}

addEventListener("change", (event) => {
  if (event.target.name === "colour") showColour(event.target.value);
});

// The reader's place. A pane is held by the element at its top, since turns come and go above and below that.

const offsetIn = (pane, element) => element.getBoundingClientRect().top - pane.getBoundingClientRect().top;
const isAtItsEnd = (pane) => pane.scrollTop + pane.clientHeight > pane.scrollHeight - 8;
const isFollowing = () => Boolean(one("[data-following]"));

function scrollPane(pane, element, offset) {
  if (pane && element) pane.scrollTop += offsetIn(pane, element) - offset;
}

function placeIn(pane) {
  if (pane.id === "turns" && isFollowing() && isInView(pane, one("#turns .chosen"))) return { follows: true };
  if (pane.matches("#conversation, #tokens") && isFollowing() && isAtItsEnd(pane)) return { follows: true };
  const top = pane.getBoundingClientRect().top;
  const held = [...pane.querySelectorAll(":scope > [id], li[id]")];
  const element = held.find((each) => each.getBoundingClientRect().bottom > top);
  return { element: element?.id, offset: element && offsetIn(pane, element) };
}

function isInView(pane, element) {
  return element && offsetIn(pane, element) >= 0 && offsetIn(pane, element) < pane.clientHeight;
}

function currentPlace() {
  const focused = document.activeElement;
  return {
    panes: Object.fromEntries(all(".pane").map((pane) => [pane.id, placeIn(pane)])),
    opened: Object.fromEntries(all("details").map((details) => [details.id, details.open])),
    focus: focused.id || focused.closest("details")?.id,
    picked: one(".picked")?.id,
    scroll: scrollY,
  };
}

function returnTo(place) {
  for (const details of all("details")) details.open = place.opened[details.id] ?? details.open;
  land();
  for (const [id, { element, offset }] of Object.entries(place.panes)) scrollPane(byId(id), byId(element), offset);
  pick(byId(place.picked));
  const focused = byId(place.focus);
  (focused?.matches("details") ? focused.firstElementChild : focused)?.focus({ preventScroll: true });
  window.scroll(0, place.scroll);
}

// Show the turn that the address names, in every pane.
function land() {
  const turn = one("#conversation > .chosen");
  scrollPane(byId("streams"), one("#streams .here"), 40);
  scrollPane(byId("turns"), one("#turns .chosen"), byId("turns")?.clientHeight / 2);
  if (isFollowing()) {
    for (const pane of all("#conversation, #tokens")) pane.scrollTop = pane.scrollHeight;
    return;
  }
  const token = byId(turn?.dataset.token);
  const first = Number(byId("tokens")?.dataset.start);
  const fromTheTokens = first ? all("[data-token]").find((each) => each.dataset.token.slice(1) >= first) : null;
  scrollPane(byId("conversation"), turn ?? fromTheTokens, 60);
  if (token?.matches(".tokens > span")) scrollPane(byId("tokens"), token, 80);
  pick(token);
}

function arrive() {
  history.scrollRestoration = "manual";
  if (isFollowing()) setInTheAddress("turn", "last");
  const [navigation] = performance.getEntriesByType("navigation");
  const saved = navigation.type !== "navigate" && sessionStorage.getItem(location.href);
  if (saved) return returnTo(JSON.parse(saved));
  land();
  if (isFollowing()) return;
  one("[aria-current]")?.focus({ preventScroll: true });
  if (one(".chosen")) byId("conversation").parentElement.scrollIntoView({ block: "nearest" });
}

// Following

// While the reader has scrolled back, the stream and the stretch that are shown stay, even if the session forks.
function holdStill() {
  setInTheAddress("at", byId("tokens").dataset.start);
  setInTheAddress("via", byId("tokens").dataset.lastTurn);
}

function letGo() {
  if (!new URL(location.href).searchParams.has("at")) return;
  setInTheAddress("at", null);
  if (byId("purpose").textContent === "main") setInTheAddress("via", null);
}

async function refresh() {
  const text = async (address) => (await fetch(address)).text();
  if (document.hidden || (await text(`${location.pathname}/stamp`)) === one("[data-stamp]").dataset.stamp) return;
  if (isFollowing() && byId("tokens")) {
    if (all("#conversation, #tokens").every(isAtItsEnd)) letGo();
    else holdStill();
  }
  const fresh = new DOMParser().parseFromString(await text(location.href), "text/html");
  if (!fresh.querySelector(".session")) return location.reload();
  const place = currentPlace();
  const colour = one("[name=colour]:checked")?.value;
  one("main").replaceWith(fresh.querySelector("main"));
  if (colour) showColour(colour);
  returnTo(place);
}

async function keepFresh() {
  while (one("[data-stamp]")) {
    await new Promise((resolve) => setTimeout(resolve, 1500));
    try {
      await refresh();
    } catch (error) {
      if (!(error instanceof TypeError)) throw error;  // That is what fetch throws while the gateway restarts.
    }
  }
}

if (one(".session")) {
  addEventListener("pagehide", () => sessionStorage.setItem(location.href, JSON.stringify(currentPlace())));
  arrive();
  keepFresh();
}
