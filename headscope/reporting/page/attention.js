// Where the chosen head looks: the query, its keys, and the views that show them.
//
// A view shows `size` units (tokens, segments or patches) in its `box`. It has:
//   load(head)          the head's { keysOf(query), map }
//   under(event)        the query under the pointer, if any
//   elementOf(unit)     its place in the box; label(unit) and context(unit) name it elsewhere
//   paint(weights)      shades the keys
//   first(head)         the query to start on
//   queries             if not every unit is a query, those that are
//   pattern             the side and pooling of its map, if it draws one
const LISTED_KEYS = 5;
const views = data.image ? [imageView()] : [tokenView(), ...(data.segments ? [segmentView()] : [])];
// The pointer previews queries until one is held. Each view keeps its own `home`, to which the preview returns, and `held`.
const looking = { view: views[0], weights: null, query: 0, latest: null };

function buildAttention() {
  for (const view of views) {
    view.queries ??= Array.from({ length: view.size }, (_, unit) => unit);
    filled(view.box, { tabindex: 0, role: "group", "aria-label": `${view.name}. Arrow keys choose a query.` }, []);
    followPointer(view.box, view.under);
    const step = (by) => () => hold(view.queries[clamp(view.queries.indexOf(looking.query) + by, 0, view.queries.length - 1)]);
    onKeys(view.box, {
      ArrowLeft: step(-1), ArrowRight: step(1), ArrowUp: step(-view.stride), ArrowDown: step(view.stride),
      Home: step(-Infinity), End: step(Infinity),
    });
    byId("stage").append(view.box);
    if (views.length > 1) byId("views").append(button(() => showAttention(view), { class: "plain" }, view.name));
  }
  onKeys(byId("attention"), { Escape: release });
  byId("release").addEventListener("click", release);
  byId("to-query").addEventListener("click", () => {
    looking.view.box.focus({ preventScroll: true });
    hold(looking.query);
  });
  buildPattern();
}

async function showAttention(view = looking.view) {
  const head = state.head;
  const request = (looking.latest = {});
  const weights = isAbsent(head) ? null : await view.load(head);
  if (request !== looking.latest) return;
  Object.assign(looking, { view, weights });
  views.forEach((each, index) => {
    each.box.hidden = each !== view;
    byId("views").children[index]?.setAttribute("aria-pressed", each === view);
  });
  byId("view-note").textContent = view.note ?? "";
  drawPattern();
  if (!view.held) view.home = view.first(head);
  showQuery(view.home);
  revealUnit(view.home);
  byId("attention").dataset.shows = nameOf(head);
}

function followPointer(element, queryAt) {
  const isQuery = (query) => Number.isInteger(query) && query >= 0;
  element.addEventListener("pointermove", (event) => {
    const query = looking.view.held ? null : queryAt(event);
    if (isQuery(query) && query !== looking.query) showQuery(query);
  });
  element.addEventListener("click", (event) => isQuery(queryAt(event)) && hold(queryAt(event)));
  element.addEventListener("pointerleave", () => looking.query === looking.view.home || showQuery(looking.view.home));
}

function hold(query) {
  Object.assign(looking.view, { home: query, held: true });
  showQuery(query);
  revealUnit(query);
}

function release() {
  looking.view.held = false;
  looking.view.box.focus({ preventScroll: true });
  showQuery(looking.query);
}

// From an example.
async function goToQuery(query, key) {
  Object.assign(views[0], { home: query, held: true });
  await showAttention(views[0]);
  markUnit("found", key);
  bringIntoWindow(byId("attention"));
  views[0].box.focus({ preventScroll: true });
}

// The query stays, so that moving the pointer over the text does not lose it.
function goToKey(key) {
  Object.assign(looking.view, { home: looking.query, held: true });
  describeHolding();
  markUnit("found", key);
  revealUnit(key);
  byId("to-query").hidden = false;
}

// A block of text that is out of view has only an estimated height, so the first scroll may miss.
function revealUnit(unit) {
  const element = looking.view.elementOf(unit);
  const box = element.closest("#other-tokens") ?? looking.view.box;
  reveal(element, box);
  requestAnimationFrame(() => reveal(element, box));
}

function markUnit(name, unit) {
  looking.view.box.querySelector(`.${name}`)?.classList.remove(name);
  if (unit !== null) looking.view.elementOf(unit).classList.add(name);
}

function showQuery(query) {
  const { view, weights } = looking;
  const keys = weights ? weights.keysOf(query) : [];
  looking.query = query;
  markUnit("query", query);
  markUnit("found", null);
  markPatternRow(query);
  view.paint(new Map(keys));
  listKeys(keys.filter(([, weight]) => weight >= 0.005).slice(0, LISTED_KEYS));
  describeHolding();
  byId("to-query").hidden = true;
}

function describeHolding() {
  const { held, unit } = looking.view;
  byId("hint").textContent = held ? `held; click another ${unit} to change it` : `point at a ${unit}, and click to hold it`;
  byId("release").hidden = !held;
}

function listKeys(keys) {
  const { view, weights, query } = looking;
  const verdict = !weights ? "has no weights, since this layer has no such head." : keys.length ? "looks at:"
    : `gives no key ${view.floor ?? 1}% of its weight.`;
  byId("query").replaceChildren(...view.label(query), ` ${verdict}`);
  byId("key-list").replaceChildren(...keys.map(([key, weight]) => button(
    () => goToKey(key), { "data-key": key, title: "Show this key" }, meter(weight.toFixed(2), weight),
    view.unit === "token" ? note(count(key)) : "", view.context(key, "key"),
  )));
}
