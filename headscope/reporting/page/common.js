// The data, the state and small helpers. A head is its index, layer * data.heads + head.
// Strings from the data enter the page as text nodes and attribute values only, never as markup.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const everyHead = Array.from({ length: data.layers * data.heads }, (_, head) => head);

const effect = data.effect.values && { name: "ablation effect", signed: true, summary: data.effect.note, ...data.effect };
const columns = [...data.scores, ...(effect ? [effect] : [])];
for (const column of columns) {
  const present = column.values.filter((value) => value !== null);
  // A score's scale reaches at least 0.2, so that a model with no such head does not look full of them.
  column.reach = present.reduce((most, value) => Math.max(most, Math.abs(value)), column.signed ? 0 : 0.2);
  column.empty = !present.length;
  column.digits = column.signed ? Math.min(Math.max(3, 2 - Math.floor(Math.log10(column.reach || 1))), 7)
    : column.reach >= 1000 ? 0 : column.reach >= 10 ? 1 : 3;
}
const columnOf = (name, source) => columns.find((column) => column.name === name && (column.source ?? source) === source);

const state = { head: null, colour: columnOf("prefix_matching", "probe"), role: null };

const nameOf = (head) => `${Math.floor(head / data.heads)}.${head % data.heads}`;
const rolesOf = (head) => data.roles.filter((role) => role.heads.includes(head));
const isShown = (head) => !state.role || state.role.heads.includes(head);
const count = (number) => String(number).replace(/\B(?=(\d{3})+$)/g, ",");
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

function format(column, value) {
  if (value === null) return "–";
  return (column.signed ? (value < 0 ? "−" : "+") : "") + Math.abs(value).toFixed(column.digits);
}

// Missing values go last, whichever the direction.
function ranked(values, descending = true) {
  const order = (a, b) => (a === null) - (b === null) || (a === b ? 0 : a < b === descending ? 1 : -1);
  return [...everyHead].sort((a, b) => order(values[a], values[b]));
}

function make(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

const headLink = (head, attributes = {}, text = nameOf(head)) =>
  make("a", { href: `#${nameOf(head)}`, "data-head": head, ...attributes }, text);
const roleTags = (head) => rolesOf(head).map((role) => make("span", { class: "tag" }, role.name));
const meter = (text, share) =>
  make("span", { class: "meter" }, make("span", {}, text), make("i", { style: `--share:${100 * share || 0}%` }));

// [red, green, blue] at a place from 0 to 1 along a ramp.
function colourAt(stops, place) {
  const along = clamp(place, 0, 1) * (stops.length - 1);
  const index = Math.min(Math.floor(along), stops.length - 2);
  return [1, 3, 5].map((start) => {
    const [from, to] = [index, index + 1].map((stop) => parseInt(stops[stop].slice(start, start + 2), 16));
    return Math.round(from + (to - from) * (along - index));
  });
}

function drawLegend(element, stops, low, high) {
  element.replaceChildren(low, make("i", { style: `background:linear-gradient(90deg,${stops})` }), high);
}

// Scrolls the box alone, and only if it must; scrollIntoView would move the page, or the notebook around it.
function reveal(element, box) {
  const top = element.getBoundingClientRect().top - box.getBoundingClientRect().top;
  if (top < 30 || top > box.clientHeight - 30) box.scrollTop += top - box.clientHeight / 2;
}

function onKeys(element, actions) {
  element.addEventListener("keydown", (event) => {
    if (event.altKey || event.ctrlKey || event.metaKey || !Object.hasOwn(actions, event.key)) return;
    event.preventDefault();
    actions[event.key]();
  });
}
