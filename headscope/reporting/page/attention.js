// The chosen head's attention: over the text, as a list of keys, and as a map. attention.py describes the packing.
const { pool, side } = data.attention;
const LISTED_KEYS = 5;
// A piece holds whole characters, so it has several tokens where those split a character.
const pieces = [];
const pieceOf = []; // by token
const view = { map: null, top: null, query: 0, pinned: 0, chosenByUser: false, shaded: [] };

async function inflate(packed) {
  const bytes = Uint8Array.from(atob(packed), (character) => character.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Uint8Array(await new Response(stream).arrayBuffer());
}

// For each query, its [key, weight] pairs.
function unpackKeys(bytes) {
  const slots = data.attention.top * pieceOf.length;
  const kept = (bytes.length - slots) / 2;
  const rows = pieceOf.map(() => []);
  for (let slot = 0, next = slots; slot < slots; slot++) {
    if (!bytes[slot]) continue;
    const query = slot % pieceOf.length;
    const code = bytes[next] + 256 * bytes[kept + next++];
    rows[query].push([code && (code % 2 ? query - (code - 1) / 2 : query + code / 2), bytes[slot] / 100]);
  }
  return rows;
}

const weightAt = (row, column) => (view.map[row * side + column] / 255) ** 2;

function keysOf(query) {
  if (!view.map) return [];
  if (view.top) return view.top[query];
  return pieceOf.map((_, key) => [key, weightAt(query, key)]).filter(([, weight]) => weight).sort((a, b) => b[1] - a[1]);
}

// In blocks, of which the browser lays out only those in view. A block ends with a line, if there is one soon enough.
function fillText(text) {
  const blocks = [[]];
  for (const [characters, tokens] of data.pieces) {
    const element = document.createElement("span");
    if (characters.includes("\n")) {
      element.append(...characters.split(/(?=\n)/).flatMap((part) => (part[0] === "\n" ? [make("i"), part] : [part])));
    } else element.textContent = characters;
    if (tokens > 1) element.className = "split";
    const size = blocks.at(-1).length;
    const gap = size > 2000 || (size > 1000 && characters[0] === " ");
    if (gap || (size > 200 && pieces.at(-1).characters.endsWith("\n"))) blocks.push([]);
    blocks.at(-1).push(element);
    element.piece = { element, characters, tokens, first: pieceOf.length, index: pieces.length };
    pieces.push(element.piece);
    for (let token = 0; token < tokens; token++) pieceOf.push(element.piece);
  }
  text.append(...blocks.map((block) => make("div", {}, ...block)));
}

function buildAttention() {
  const text = byId("text");
  fillText(text);
  followPointer(text, tokenUnder);
  const step = (by) => () => pin(clamp(view.query + by, 0, pieceOf.length - 1));
  const stride = Math.max(pool, 10);
  onKeys(text, {
    ArrowLeft: step(-1), ArrowRight: step(1), ArrowUp: step(-stride), ArrowDown: step(stride),
    Home: step(-Infinity), End: step(Infinity),
  });

  const pattern = byId("pattern");
  const placeOf = (event) => {
    const box = pattern.getBoundingClientRect();
    const shares = [(event.clientY - box.top) / box.height, (event.clientX - box.left) / box.width];
    return shares.map((share) => clamp(Math.floor(share * side * pool), 0, pieceOf.length - 1));
  };
  followPointer(pattern, (event) => placeOf(event)[0]);
  pattern.addEventListener("pointermove", (event) => view.map && describeCell(...placeOf(event)));
  pattern.addEventListener("pointerleave", describePattern);
  drawLegend(byId("pattern-legend"), data.ramps.sequential, "0", "1");
  describePattern();
}

// Hovering shows a query, a click keeps it, and leaving returns to the one kept.
function followPointer(element, queryAt) {
  element.addEventListener("pointermove", (event) => {
    const query = queryAt(event);
    if (query !== null && query !== view.query) showQuery(query);
  });
  element.addEventListener("click", (event) => pin(queryAt(event) ?? view.query));
  element.addEventListener("pointerleave", () => showQuery(view.pinned));
}

// The tokens of a piece share its width equally.
function tokenUnder(event) {
  const piece = event.target.closest("span")?.piece;
  if (!piece) return null;
  const boxes = [...piece.element.getClientRects()];
  const box = boxes.find((each) => event.clientY <= each.bottom) ?? boxes[0];
  return piece.first + clamp(Math.floor(((event.clientX - box.left) / box.width) * piece.tokens) || 0, 0, piece.tokens - 1);
}

function pin(query, byUser = true) {
  view.pinned = query;
  view.chosenByUser ||= byUser;
  showQuery(query);
  reveal(pieceOf[query].element, byId("text"));
}

async function showAttention() {
  const head = state.head;
  const [map, keys] = await Promise.all(
    [data.attention.maps[head], data.attention.keys?.[head]].map((packed) => packed && inflate(packed)),
  );
  if (head !== state.head) return;
  Object.assign(view, { map, top: keys && unpackKeys(keys) });
  drawPattern();
  if (view.chosenByUser) showQuery(view.pinned);
  else pin(tellingQuery(), false);
  byId("attention").dataset.shows = nameOf(head);
}

// Until the reader picks a query: the one in the second half with the most weight on a key other than the first.
function tellingQuery() {
  let best = [pieceOf.length - 1, 0];
  for (let query = pieceOf.length >> 1; query < pieceOf.length; query++) {
    const weight = keysOf(query).find(([key]) => key)?.[1] ?? 0;
    if (weight > best[1]) best = [query, weight];
  }
  return best[0];
}

function showQuery(query) {
  pieceOf[view.query].element.classList.remove("query");
  pieceOf[query].element.classList.add("query");
  view.query = query;
  const keys = keysOf(query);
  shadeText(new Map(keys));
  listKeys(query, keys.filter(([, weight]) => weight >= 0.005).slice(0, LISTED_KEYS));
  byId("pattern").lastChild.style.cssText = `top:${(100 * Math.floor(query / pool)) / side}%;height:${100 / side}%`;
}

function shadeText(weights) {
  for (const piece of view.shaded) piece.element.style.background = "";
  view.shaded = new Set([...weights.keys()].map((key) => pieceOf[key]));
  for (const { element, first, tokens } of view.shaded) {
    const shades = Array.from({ length: tokens }, (_, n) => `rgba(30,140,215,${0.8 * Math.sqrt(weights.get(first + n) ?? 0)})`);
    const stripes = shades.map((shade, n) => `${shade} ${(100 * n) / tokens}% ${(100 * (n + 1)) / tokens}%`);
    element.style.background = tokens > 1 ? `linear-gradient(90deg,${stripes})` : shades[0];
  }
}

const oneLine = (some) => some.map((piece) => piece.characters).join("").replaceAll("\n", "↵").replaceAll("\t", "⇥");

function tokenName(token) {
  const piece = pieceOf[token];
  const part = piece.tokens > 1 ? ` ${token - piece.first + 1}/${piece.tokens}` : "";
  return make("b", {}, make("bdi", {}, oneLine([piece]).replace(/^ +$/, (spaces) => "␣".repeat(spaces.length))), part);
}

function listKeys(query, keys) {
  const rows = keys.map(([key, weight]) => {
    const { index } = pieceOf[key];
    const [before, after] = [pieces.slice(Math.max(index - 3, 0), index), pieces.slice(index + 1, index + 4)].map(oneLine);
    const row = make(
      "button", { "data-key": key, title: "Scroll the text to this key" },
      meter(weight.toFixed(2), weight), make("span", { class: "note" }, count(key)),
      make("span", { class: "context" }, make("bdi", {}, before), tokenName(key), make("bdi", {}, after)),
    );
    row.addEventListener("click", () => reveal(pieceOf[key].element, byId("text")));
    return row;
  });
  const verdict = !view.map ? "has no attention in this layer." : keys.length ? "attends to:"
    : `gives no key ${data.attention.floor ?? 1}% of its weight.`;
  byId("keys").replaceChildren(make("p", {}, `Token ${count(query)} `, tokenName(query), ` ${verdict}`), ...rows);
}

function drawPattern() {
  const canvas = Object.assign(byId("pattern").firstChild, { width: side, height: side });
  canvas.style.imageRendering = side > canvas.clientWidth ? "auto" : ""; // shrinking by pixels would drop thin lines
  if (!view.map) return;
  const colours = Array.from({ length: 256 }, (_, level) => [...colourAt(data.ramps.sequential, level / 255), 255]);
  const image = new ImageData(side, side);
  view.map.forEach((level, cell) => image.data.set(colours[level], 4 * cell));
  canvas.getContext("2d").putImageData(image, 0, 0);
}

function describePattern() {
  const { top, floor } = data.attention;
  byId("pattern-note").textContent = "Queries down, keys across; square-root scale. " + (pool > 1
    ? `Pooled in blocks of ${pool} tokens. The text shows each token's top ${top} keys of at least ${floor}%.`
    : "Hover over the text or this map, and click to keep a token.");
}

function describeCell(query, key) {
  const [row, column] = [query, key].map((token) => Math.floor(token / pool));
  const span = (block) => `${count(block * pool)}–${count(Math.min((block + 1) * pool, pieceOf.length) - 1)}`;
  const place = pool > 1 ? [`Queries ${span(row)} on keys ${span(column)}`] : [tokenName(query), " on ", tokenName(key)];
  byId("pattern-note").replaceChildren(...place, `: ${weightAt(row, column).toFixed(2)}`);
}
