// The chosen head's scores, ablation effect and partners.
function showHead() {
  const head = state.head;
  byId("head-name").textContent = `Head ${nameOf(head)}`;
  byId("head-roles").replaceChildren(...roleTags(head));
  byId("head-link").href = `#${nameOf(head)}`;
  byId("head-link").dataset.head = head;
  byId("head-scores").replaceChildren(...scoreRows(head));
  byId("effect").replaceChildren(...effectOf(head), make("p", { class: "note" }, data.effect.note));
  byId("partners").replaceChildren(...partnersOf(head), make("p", { class: "note" }, data.partners.note));
}

// A bar's scale is that of the map.
function scoreRows(head) {
  const cell = (column) => make("td", {}, meter(format(column, column.values[head]), column.values[head] / column.reach));
  const rows = data.scores.filter((column) => column.source === "probe").map((column) =>
    make("tr", {}, make("th", { title: column.summary }, column.name), cell(column), cell(columnOf(column.name, "text"))));
  const titles = ["Scores", "on the probe", "on the text"].map((title) => make("th", {}, title));
  return [make("thead", {}, make("tr", {}, ...titles)), make("tbody", {}, ...rows)];
}

function effectOf(head) {
  if (!effect || effect.values[head] === null) return [];
  const rank = ranked(effect.values).indexOf(head) + 1;
  const total = effect.values.filter((value) => value !== null).length;
  return [make("p", {}, make("strong", {}, format(effect, effect.values[head])), ` rank ${count(rank)} of ${count(total)}, highest first`)];
}

function partnersOf(head) {
  if (!data.partners.writers) return [];
  const partner = ([other, score]) => {
    const title = rolesOf(other).map((role) => role.name).join(", ");
    return make("td", {}, headLink(other, { title }), " ", make("small", {}, score.toFixed(3)));
  };
  const side = (name, label) => make("tbody", { "data-side": name }, ...[..."QKV"].map((kind) => {
    const found = data.partners[name][kind][head];
    return make("tr", {}, make("th", {}, label(kind)), ...(found.length ? found.map(partner) : [make("td", {}, "–")]));
  }));
  const widths = make("colgroup", {}, make("col", { style: "width:76px" }), make("col", { span: 4 }));
  return [make("table", {}, widths, side("writers", (kind) => `${kind} reads`), side("readers", (kind) => `feeds ${kind} of`))];
}
