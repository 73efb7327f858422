// The heads that feed the chosen head, those that it feeds, and the way back along them.
const trail = []; // the heads from which the reader has followed the circuit to this one
const partnersOf = (side, kind, head) => data.partners[side][kind][head];

function followCircuit(head) {
  const path = trail.at(-1) === head ? trail.slice(0, -1) : [...trail, state.head];
  const top = () => byId("circuit").getBoundingClientRect().top;
  const before = top();
  chooseHead(head, { path });
  scrollBy(0, top() - before); // the parts above differ in height from head to head
}

function showCircuit() {
  const { baseline } = data.partners;
  const reason = isAbsent(state.head) ? NO_SUCH_HEAD : data.partners.note;
  const [head, last] = [state.head, trail.at(-1)];
  byId("trail").replaceChildren(trail.length ? headLink(last, { class: "plain" }, `Back to ${nameOf(last)}`) : "");
  if (reason) return byId("partners").replaceChildren(make("p", { class: "note" }, reason));
  const titles = [["Earlier heads that feed ", nameOf(head)], ["How"], ["Later heads that ", nameOf(head), " feeds"]];
  const rows = Object.entries(COMPOSITION).map(([kind, { name, means }]) => make(
    "div", { class: "link", "data-kind": kind },
    partnerList("writers", kind), make("p", { class: "how" }, make("strong", {}, name), note(means)), partnerList("readers", kind),
  ));
  byId("partners").replaceChildren(
    make("p", { id: "story" }, make("strong", {}, `Head ${nameOf(head)} `), ...roleTags(head), " ", ...storyOf(head)),
    make("div", { class: "link titles" }, ...titles.map((title) => make("span", {}, ...title))), ...rows,
    make("p", { class: "note" }, "A score says how well what one head writes fits what the other reads, from their weights alone. "
      + `Random heads score ${baseline.toFixed(3)}. A high score shows that a link is possible, not that the model uses it.`),
  );
}

function partnerList(side, kind) {
  const links = partnersOf(side, kind, state.head).map(([other, score]) =>
    headLink(other, {}, make("b", {}, nameOf(other)), make("span", {}, ...(rolesOf(other).length ? roleTags(other) : [note("no role")])), note(score.toFixed(3))));
  const [edge, word] = side === "writers" ? [0, "earlier"] : [data.layers - 1, "later"];
  const reason = layerOf(state.head) === edge ? `None: there is no ${word} layer.` : `None: no ${word} head composes with it.`;
  const label = side === "writers" ? "Fed by" : "Feeds";
  return make("div", { "data-side": side, "data-label": label }, ...(links.length ? links : [note(reason)]));
}

// A partner by K-composition that has this role and is well above chance: the one just left, or else the strongest.
function keyPartner(side, head, role) {
  const found = partnersOf(side, "K", head).filter(([other, score]) => hasRole(other, role) && score > 1.5 * data.partners.baseline);
  return (found.find(([other]) => other === trail.at(-1)) ?? found[0])?.[0];
}

function storyOf(head) {
  const writer = hasRole(head, "induction") ? keyPartner("writers", head, "previous-token") : undefined;
  if (writer !== undefined) {
    return ["can read its keys from previous-token head ", headLink(writer), ". In “Ada Byron … Ada”, that head marks “Byron” as the token after “Ada”. "
      + "At the next “Ada”, this head searches for that mark and finds “Byron”. Such a pair is an induction circuit."];
  }
  const reader = hasRole(head, "previous-token") ? keyPartner("readers", head, "induction") : undefined;
  if (reader !== undefined) {
    return ["can feed the keys of induction head ", headLink(reader), ". In “Ada Byron … Ada”, this head marks “Byron” as the token after “Ada”. "
      + "At the next “Ada”, that head searches for the mark and finds “Byron”. Such a pair is an induction circuit."];
  }
  return ["reads what earlier layers wrote at each token, and adds its own output for later layers to read. "
    + "One head can feed another in three ways."];
}
