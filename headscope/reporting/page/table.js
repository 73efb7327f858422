// The sortable table of heads.
const table = { source: "probe", sortedBy: "prefix_matching", descending: true, order: everyHead };
const PLAIN_COLUMNS = [
  { name: "head", values: everyHead },
  { name: "roles", values: everyHead.map((head) => rolesOf(head).map((role) => role.name).join() || null) },
];
const numberColumns = () => columns.filter((column) => (column.source ?? table.source) === table.source);

function buildTable() {
  const titles = [...PLAIN_COLUMNS, ...numberColumns()].map((column) => {
    const words = column.name.split(/(?<=_)/).flatMap((word) => [word, make("wbr")]);
    const button = make("button", { title: column.summary ?? "", "aria-label": column.name }, ...words);
    button.addEventListener("click", () => {
      table.descending = table.sortedBy === column.name ? !table.descending : !PLAIN_COLUMNS.includes(column);
      table.sortedBy = column.name;
      fillTable();
    });
    return make("th", { scope: "col" }, button);
  });
  byId("table").tHead.append(make("tr", {}, ...titles));
  byId("source").value = table.source; // a browser may restore the choice from before a reload
  byId("source").addEventListener("change", (event) => {
    table.source = event.target.value;
    fillTable();
  });
  fillTable();
}

function fillTable() {
  const numbers = numberColumns();
  const sorted = [...PLAIN_COLUMNS, ...numbers].find((column) => column.name === table.sortedBy);
  table.order = ranked(sorted.values, table.descending).filter(isShown);
  byId("table").tBodies[0].replaceChildren(...table.order.map((head) => make(
    "tr", {}, make("td", {}, headLink(head)), make("td", {}, ...roleTags(head)),
    ...numbers.map((column) => make("td", {}, format(column, column.values[head]))),
  )));
  for (const title of byId("table").tHead.rows[0].cells) {
    title.ariaSort = title.textContent !== table.sortedBy ? null : table.descending ? "descending" : "ascending";
  }
  const kind = state.role ? `${state.role.name} ` : "";
  byId("table-title").textContent = `${count(table.order.length)} ${kind}head${table.order.length === 1 ? "" : "s"}`;
  byId("table").parentNode.scrollTop = 0;
  markTable();
}

function markTable() {
  byId("table").querySelector(".chosen")?.classList.remove("chosen");
  byId("table").tBodies[0].rows[table.order.indexOf(state.head)]?.classList.add("chosen");
}

function stepThroughTable(by) {
  const place = table.order.indexOf(state.head);
  if (table.order.length) chooseHead(table.order[place < 0 ? 0 : clamp(place + by, 0, table.order.length - 1)]);
}
