// The data, the state and small helpers. A head is its index, layer * data.heads + head.
// Strings from the data enter the page as text nodes and attribute values only, never as markup.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const everyHead = Array.from({ length: data.layers * data.heads }, (_, head) => head);

const effect = data.effect.values && { name: "ablation effect", ...data.effect };
const columns = [...data.scores, ...(effect ? [effect] : [])];
for (const column of columns) {
  const present = column.values.filter((value) => value !== null);
  // A score's colours reach at least 0.2, so that a model with no such head does not look full of them.
  column.reach = present.reduce((most, value) => Math.max(most, Math.abs(value)), column === effect ? 0 : 0.2);
  column.empty = !present.length;
  column.hasGaps = present.length < everyHead.length;
  column.digits = column === effect ? Math.min(Math.max(3, 2 - Math.floor(Math.log10(column.reach || 1))), 7)
    : column.reach >= 1000 ? 0 : column.reach >= 10 ? 1 : 3;
}
const sources = data.probe ? ["probe", "text"] : ["text"];
const sourceName = (source) => `the ${source === "probe" ? source : data.subject}`;
const sourceInFull = (source) => (source === "probe" ? "repeated random tokens (the probe)" : sourceName(source));
// With no source, that on the probe if there is one.
const columnOf = (name, source) =>
  columns.find((column) => column.name === name && (!source || (column.source ?? source) === source));

const firstColumn = columnOf({ text: "prefix_matching", image: "nearby_patches", prompt: "image_share" }[data.subject]);
const state = {
  head: null, role: null, colour: firstColumn,
  source: firstColumn.source, sortedBy: firstColumn.name, descending: true, // of the table
};

const layerOf = (head) => Math.floor(head / data.heads);
const nameOf = (head) => `${layerOf(head)}.${head % data.heads}`;
const rolesOf = (head) => data.roles.filter((role) => role.heads.includes(head));
const hasRole = (head, name) => rolesOf(head).some((role) => role.name === name);
const isAbsent = (head) => !(data.image ?? data.attention).maps[head];
const isShown = (head) => !state.role || state.role.heads.includes(head);
const count = (number) => String(number).replace(/\B(?=(\d{3})+$)/g, ",");
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const capital = (text) => text[0].toUpperCase() + text.slice(1);

function format(column, value) {
  if (value === null) return "–";
  const size = Math.abs(value).toFixed(column.digits);
  return column.signed && Number(size) ? (value < 0 ? "−" : "+") + size : size;
}

// Missing values go last, whichever the direction.
function ranked(values, descending = true) {
  const order = (a, b) => (a === null) - (b === null) || (a === b ? 0 : a < b === descending ? 1 : -1);
  return [...everyHead].sort((a, b) => order(values[a], values[b]));
}

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}
const make = (tag, attributes = {}, ...children) => filled(document.createElement(tag), attributes, children);
const draw = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function button(action, attributes, ...children) {
  const element = make("button", attributes, ...children);
  element.addEventListener("click", action);
  return element;
}

const note = (...children) => make("span", { class: "note" }, ...children);
const headLink = (head, attributes = {}, ...children) =>
  make("a", { href: `#${nameOf(head)}`, "data-head": head, ...attributes }, ...(children.length ? children : [nameOf(head)]));
const roleTags = (head) => rolesOf(head).map((role) => make("span", { class: "tag" }, role.name));
// Every bar on the page shows a weight, from 0 to 1.
const meter = (text, weight) =>
  make("span", { class: "meter" }, make("span", {}, text), make("i", { style: `--share:${100 * weight}%` }));

// Scrolls the box alone, and only if it must; scrollIntoView would move the page, or the notebook around it.
// The box's first `covered` pixels lie under a sticky header.
function reveal(element, box, covered = 0) {
  const [inner, outer] = [element, box].map((each) => each.getBoundingClientRect());
  const top = inner.top - outer.top - covered;
  const room = box.clientHeight - covered - inner.height;
  if (top < 0 || top > room) box.scrollTop += top - Math.max(room, 0) / 2;
}

// Scrolls this page alone, so that the element starts in the window.
function bringIntoWindow(element) {
  const { top } = element.getBoundingClientRect();
  if (top < 0 || top > innerHeight - 240) scrollBy(0, top - 10);
}

function onKeys(element, actions) {
  element.addEventListener("keydown", (event) => {
    if (event.altKey || event.ctrlKey || event.metaKey || !Object.hasOwn(actions, event.key)) return;
    event.preventDefault();
    actions[event.key]();
  });
}
