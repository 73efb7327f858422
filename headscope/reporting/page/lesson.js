// What the chosen head's role means, in words and in a sketch.
function showLesson() {
  const head = state.head;
  const roles = rolesOf(head);
  const role = roles.includes(state.role) ? state.role : roles[0];
  if (!role) return byId("lesson").replaceChildren(make("div", {}, ...withoutRole(head)));
  const { long, sketch } = LESSONS[role.name];
  const column = columnOf(role.score);
  const others = roles.filter((other) => other !== role).map((other) => ` It also ${LESSONS[other.name].short}.`);
  const evidence = `It scores ${format(column, column.values[head])} on ${sourceInFull(column.source)}. The role needs ${ruleOf(role)}.`;
  const picture = draw("svg", { viewBox: "0 0 300 76", role: "img", "aria-label": sketch.caption }, ...(sketch.grid ? gridSketch() : rowSketch(sketch)));
  byId("lesson").replaceChildren(
    make("div", {}, make("p", {}, long, ...others), make("p", { class: "note" }, evidence)),
    make("figure", {}, picture, make("figcaption", { class: "note" }, sketch.caption)),
  );
}

function withoutRole(head) {
  const scoreOf = (role) => columnOf(role.score).values[head];
  if (isAbsent(head)) return [make("p", {}, NO_SUCH_HEAD)];
  const nearness = (role) => scoreOf(role) / role.threshold;
  const nearest = data.roles.reduce((best, role) => (nearness(role) > nearness(best) ? role : best));
  return [
    make("p", {}, "This head has none of the simple roles. Its habit may be weaker, or may depend on what the input means. "
      + "Its examples below are the best guide to what it does."),
    make("p", { class: "note" }, `It comes nearest to the ${nearest.name} role, which ${LESSONS[nearest.name].short}: `
      + `it scores ${format(columnOf(nearest.score), scoreOf(nearest))}, and the role needs ${ruleOf(nearest)}.`),
  ];
}

// Boxes for the tokens, and an arrow from the query to each key.
function rowSketch({ tokens, looks, predicts }) {
  const words = predicts ? [...tokens, `${predicts}?`] : tokens;
  const [width, query] = [300 / words.length, tokens.length - 1];
  const middle = (index) => (index + 0.5) * width;
  const boxes = words.map((word, index) => {
    const kind = index === query ? "query" : index > query ? "guess" : looks[index] >= 0.2 ? "key" : "";
    return draw(
      "g", { class: kind }, draw("rect", { x: index * width + 2, y: 38, width: width - 4, height: 22, rx: 4 }),
      draw("text", { x: middle(index), y: 53 }, word), draw("text", { x: middle(index), y: 73, class: "label" }, kind),
    );
  });
  const arrows = Object.entries(looks).map(([key, weight]) => {
    const [from, to] = [middle(query), middle(Number(key))];
    const top = 22 - 6 * (query - key);
    const d = `M${from} 36 C${from} ${top} ${to} ${top} ${to} 35 m-3 -6 l3 6 l5 -4`;
    return draw("path", { d, "stroke-width": 0.6 + 1.6 * weight, opacity: 0.4 + 0.6 * weight });
  });
  return [...boxes, ...arrows];
}

function gridSketch() {
  return Array.from({ length: 45 }, (_, cell) => {
    const [row, column] = [Math.floor(cell / 9), cell % 9];
    const kind = ["query", "key"][Math.max(Math.abs(row - 2), Math.abs(column - 4))] ?? "";
    return draw("g", { class: kind }, draw("rect", { x: 83 + 15 * column, y: 1 + 15 * row, width: 13, height: 13, rx: 2 }));
  });
}
