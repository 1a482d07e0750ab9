// Live updates, filters that apply as you type, and keys. The server renders every page; this fetches and patches it.

const main = document.querySelector("main");
const scroller = document.scrollingElement;
const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));
const isAtBottom = () => scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 60;
const toBottom = () => scroller.scrollTo(0, scroller.scrollHeight);

// Make `old` like `fresh`, and keep what the reader has opened, focused, typed or selected.
function patch(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeType !== Node.ELEMENT_NODE) {
    old.nodeValue = fresh.nodeValue;
    return;
  }
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  const keyOf = (node) => `${node.nodeName} ${node.id ?? ""}`;
  const unused = Map.groupBy(old.childNodes, keyOf);
  const wanted = [...fresh.childNodes].map((node) => {
    const match = unused.get(keyOf(node))?.shift();
    if (match) patch(match, node);
    return match ?? node;
  });
  for (const node of [...unused.values()].flat()) node.remove();
  // Moving an element would take its focus away, so the others go round the one that has it.
  let next = null;
  for (const node of wanted.reverse()) {
    if (node.contains(document.activeElement)) {
      while (node.nextSibling !== next) node.nextSibling.remove();
    } else if (node.parentNode !== old || node.nextSibling !== next) {
      old.insertBefore(node, next);
    }
    next = node;
  }
}

// One fetch at a time, so that typing does not pile up searches. The last address always gets its turn.
let fetching = Promise.resolve();
let queued = null;

function refresh() {
  queued ??= fetching = fetching.catch(() => {}).then(async () => {
    queued = null;
    const asked = location.href;
    const address = new URL(asked);
    if (main.dataset.keep) address.searchParams.set("keep", main.dataset.keep);
    const response = await fetch(address);
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    if (asked !== location.href) return;
    const follows = "follow" in main.dataset && isAtBottom();
    patch(main, page.querySelector("main"));
    document.title = page.title;
    if (follows) toBottom();
  });
  return queued;
}

async function watch() {
  const { session } = main.dataset;
  let after = Number(main.dataset.revision ?? 0);
  // An error page goes on waiting if it has replaced a live one, since a session can come back.
  const isLive = () => "revision" in main.dataset || session !== undefined;
  for (;;) {
    // A browser has few connections for one host, so only pages in view hold one.
    if (document.hidden || !isLive()) {
      await sleep(250);
      continue;
    }
    try {
      const response = await fetch(`changes?${new URLSearchParams({ after, id: session ?? "" })}`);
      const latest = await response.json();
      const start = performance.now();
      if (isLive() && (latest > after || "timed" in main.dataset)) await refresh();
      after = Math.max(latest, Number(main.dataset.revision ?? 0));
      document.getElementById("offline").hidden = true;
      await sleep(Math.max(session === undefined ? 300 : 50, 2 * (performance.now() - start)));
    } catch {
      await sleep(1000);
      document.getElementById("offline").hidden = false;
    }
  }
}

function applyFilters(form) {
  const address = new URL(form.action);
  address.search = new URLSearchParams([...new FormData(form)].filter(([, value]) => value));
  history.replaceState(null, "", address);
  main.ariaBusy = "true";
  return refresh();
}

function move(step) {
  const stops = [...main.querySelectorAll("[data-stop]")];
  const index = stops.indexOf(document.activeElement.closest("[data-stop]"));
  const top = parseFloat(getComputedStyle(scroller).scrollPaddingTop);
  const stop = index < 0 ? stops.find((one) => one.getBoundingClientRect().bottom > top) : stops[index + step];
  stop?.focus({ preventScroll: true });
  stop?.scrollIntoView({ block: "nearest" });
}

main.addEventListener("input", ({ target }) => {
  if (target.form?.matches("[data-instant]")) applyFilters(target.form);
});

document.addEventListener("keydown", async (event) => {
  const { key, target } = event;
  if (event.metaKey || event.isComposing || event.ctrlKey !== event.altKey) return; // Both together are AltGr.
  const isField = target.matches("input:not([type=checkbox]), select");
  const shortcut = [...document.querySelectorAll("[data-key]")].find((one) => one.dataset.key === key);
  if (isField && key === "Escape") {
    target.blur();
  } else if (target.matches("[data-instant] input") && (key === "Enter" || key === "ArrowDown")) {
    event.preventDefault();
    await fetching;
    main.querySelector("[data-stop]")?.focus();
  } else if (isField) {
    return;
  } else if (key === "/") {
    const search = document.getElementById("search");
    if (search) search.select();
    else location.href = document.querySelector(".brand").href + "#search";
  } else if (key === "j" || key === "k") {
    move(key === "j" ? 1 : -1);
  } else if (target.matches(".row") && (key === "ArrowDown" || key === "ArrowUp")) {
    move(key === "ArrowDown" ? 1 : -1);
  } else if (shortcut) {
    shortcut.click();
  } else {
    return;
  }
  event.preventDefault();
});

if (performance.getEntriesByType("navigation")[0].type === "navigate") {
  const hit = main.querySelector(".hit");
  if (hit) hit.scrollIntoView({ block: "start" });
  else if ("fromEnd" in main.dataset) toBottom();
}
watch();
