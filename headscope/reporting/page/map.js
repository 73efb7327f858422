// The map of all heads, its colours and the list of roles.
const cells = everyHead.map((head) => {
  const role = rolesOf(head)[0];
  const minor = role && role.mark === role.mark.toLowerCase();
  return headLink(head, { role: "gridcell", tabindex: -1, class: minor ? "minor" : "" }, role?.mark ?? "");
});

function buildMap() {
  const map = byId("map");
  const row = clamp(Math.floor(460 / data.layers), 11, 32);
  const mark = Math.min(row - 3, Math.floor(400 / data.heads), 13);
  map.style.cssText = `--heads:${data.heads};--row:${row}px;--mark:${mark}px;--gap:${mark < 13 ? 1 : 2}px`;
  const step = data.heads > 16 ? Math.ceil(data.heads / 32) * 4 : 1;
  const numbers = everyHead.slice(0, data.heads).map((head) => make("span", { role: "columnheader" }, head % step ? "" : head));
  map.append(make("div", { role: "row", style: "height:16px" }, make("span", { role: "columnheader" }, "head"), ...numbers));
  for (let layer = 0; layer < data.layers; layer++) {
    const label = make("span", { role: "rowheader" }, layer ? layer : "layer 0");
    map.append(make("div", { role: "row" }, label, ...cells.slice(layer * data.heads, (layer + 1) * data.heads)));
  }
  const move = (down, across) => () => {
    const layer = clamp(Math.floor(state.head / data.heads) + down, 0, data.layers - 1);
    chooseHead(layer * data.heads + clamp((state.head % data.heads) + across, 0, data.heads - 1));
  };
  onKeys(map, {
    ArrowLeft: move(0, -1), ArrowRight: move(0, 1), ArrowUp: move(-1, 0), ArrowDown: move(1, 0),
    Home: move(0, -Infinity), End: move(0, Infinity),
  });
  buildColourMenu();
  buildRoles();
  paintMap();
}

function buildColourMenu() {
  const menu = byId("colour");
  for (const [source, label] of [["probe", "On the probe"], ["text", "On the text"], [undefined, "Ablation"]]) {
    const options = columns.filter((column) => column.source === source).map((column) => {
      const text = column.name + (source === "text" ? " (text)" : "");
      return Object.assign(new Option(text, columns.indexOf(column)), { disabled: column.empty });
    });
    if (options.length) menu.append(make("optgroup", { label }, ...options));
  }
  menu.value = columns.indexOf(state.colour);
  menu.addEventListener("change", () => {
    state.colour = columns[menu.value];
    paintMap();
  });
}

function buildRoles() {
  const buttons = data.roles.map((role) => {
    const button = make(
      "button", { "aria-pressed": false },
      make("b", {}, role.mark), make("span", {}, role.name),
      make("code", {}, `${role.score} ≥ ${role.threshold}`), make("span", {}, count(role.heads.length)),
    );
    button.addEventListener("click", () => {
      state.role = state.role === role ? null : role;
      buttons.forEach((each, index) => each.setAttribute("aria-pressed", data.roles[index] === state.role));
      paintMap();
      fillTable();
    });
    return button;
  });
  byId("roles").append(...buttons);
}

function paintMap() {
  const column = state.colour;
  const stops = column.signed ? data.ramps.diverging : data.ramps.sequential;
  cells.forEach((cell, head) => {
    const value = column.values[head];
    const share = value / column.reach || 0;
    // A few heads have effects far above the rest, which a linear scale would leave white.
    const place = column.signed ? 0.5 + (Math.sign(share) * Math.sqrt(Math.abs(share))) / 2 : share;
    const [red, green, blue] = value === null ? [217, 217, 217] : colourAt(stops, place);
    cell.style.background = `rgb(${red},${green},${blue})`;
    cell.style.color = 0.3 * red + 0.59 * green + 0.11 * blue < 135 ? "white" : cell.matches(".minor") ? "#4a5765" : "var(--ink)";
    cell.classList.toggle("dimmed", !isShown(head));
    cell.title = [nameOf(head), `${column.name} ${format(column, value)}`, ...rolesOf(head).map((role) => role.name)].join(" · ");
    cell.setAttribute("aria-label", cell.title);
  });
  drawLegend(byId("map-legend"), stops, column.signed ? format(column, -column.reach) : "0", format(column, column.reach));
  byId("colour-note").textContent = column.signed
    ? `${column.summary} Square-root scale.`
    : `${column.summary[0].toUpperCase()}${column.summary.slice(1)}, on the ${column.source}.`;
}

function markMap() {
  cells.forEach((cell, head) => {
    cell.setAttribute("aria-selected", head === state.head);
    cell.tabIndex = head === state.head ? 0 : -1;
  });
  if (byId("map").contains(document.activeElement)) cells[state.head].focus({ preventScroll: true });
}
