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
  const changed = new URL(address, location.href);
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
    link.setAttribute("href", withParameter(link.getAttribute("href"), "colour", value).search);
  }
}

addEventListener("change", (event) => {
  if (event.target.name === "colour") showColour(event.target.value);
});

// The reader's place. A pane is held by the element at its top, since turns come and go above and below that.

const offsetIn = (pane, element) => element.getBoundingClientRect().top - pane.getBoundingClientRect().top;
const isAtItsEnd = (pane) => pane.scrollTop + pane.clientHeight > pane.scrollHeight - 8;
const isFollowing = () => Boolean(one("[data-following]"));
const isSelecting = () => !getSelection().isCollapsed;

function scrollPane(pane, element, offset) {
  if (pane && element) pane.scrollTop += offsetIn(pane, element) - offset;
}

function placeIn(pane) {
  if (pane.id === "turns" && isFollowing() && isInView(pane, one("#turns .chosen"))) return { follows: true };
  if (pane.matches("#conversation, #tokens") && isFollowing() && isAtItsEnd(pane) && !isSelecting()) return { follows: true };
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

// While the reader has scrolled back or selected text, the stream and the stretch that are shown stay, even past a fork.
function holdStill() {
  setInTheAddress("at", byId("tokens").dataset.start);
  setInTheAddress("via", byId("tokens").dataset.lastTurn);
}

function letGo() {
  if (!new URL(location.href).searchParams.has("at")) return;
  setInTheAddress("at", null);
  if (byId("purpose").textContent === "main") setInTheAddress("via", null);
}

// Makes a node like its fresh copy. What hasn't changed is left alone, so that selected text stays selected.
function patch(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (!(old instanceof Element)) return old.replaceWith(fresh);
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    if (name === "open") continue;
    if (fresh.hasAttribute(name)) old.setAttribute(name, fresh.getAttribute(name));
    else old.removeAttribute(name);
  }
  let here = old.firstChild;
  const step = () => {
    const passed = here;
    here = here.nextSibling;
    return passed;
  };
  const dropUntil = (kept) => {
    while (here !== kept) step().remove();
  };
  for (const node of [...fresh.childNodes]) {
    if (node.id && byId(node.id)?.parentNode === old) dropUntil(byId(node.id));
    if (here?.nodeName === node.nodeName && here.id === node.id) patch(step(), node);
    else old.insertBefore(node, here);
  }
  dropUntil(null);
}

class Offline extends Error {}

async function fetchText(address) {
  try {
    const response = await fetch(address, { signal: AbortSignal.timeout(10000) });
    if (response.ok) return await response.text();
    if (response.status === 401) throw new Offline("You are signed out. Load the page again to sign in.");
    if (response.status === 404) throw new Offline("This session is no longer in the store.");
    throw new Offline(`The server answers ${response.status}. This page goes on when that is over.`);
  } catch (error) {
    throw error instanceof Offline ? error : new Offline("The server doesn't answer. This page goes on when it is back.");
  }
}

async function refresh() {
  if ((await fetchText(`${location.pathname}/stamp`)) === one("[data-stamp]").dataset.stamp) return;
  if (isFollowing() && byId("tokens")) {
    if (all("#conversation, #tokens").every(isAtItsEnd) && !isSelecting()) letGo();
    else holdStill();
  }
  const fresh = new DOMParser().parseFromString(await fetchText(location.href), "text/html");
  const place = currentPlace();
  const colour = one("[name=colour]:checked")?.value;
  patch(one("main"), fresh.querySelector("main"));
  if (colour) showColour(colour);
  returnTo(place);
}

// The notice makes the panes shorter, which must not look as if the reader had scrolled back.
function showOffline(text) {
  if (byId("offline")?.textContent === text) return;
  const place = currentPlace();
  byId("offline")?.remove();
  const notice = { id: "offline", className: "notice", role: "status", textContent: text };
  if (text) one("main").prepend(Object.assign(document.createElement("p"), notice));
  returnTo(place);
}

async function keepFresh() {
  while (one("[data-stamp]")) {
    await new Promise((resolve) => setTimeout(resolve, 1500));
    if (document.hidden) continue;
    try {
      await refresh();
      showOffline(undefined);
    } catch (error) {
      if (!(error instanceof Offline)) throw error;
      showOffline(error.message);
    }
  }
}

if (one(".session")) {
  addEventListener("pagehide", () => sessionStorage.setItem(location.href, JSON.stringify(currentPlace())));
  arrive();
  keepFresh();
}
