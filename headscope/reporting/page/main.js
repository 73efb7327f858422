// Choosing a head, links to heads, and the start.
const hasAddress = location.protocol !== "about:"; // inline in a notebook it has none

function chooseHead(head, { remember = true } = {}) {
  state.head = head;
  markMap();
  markTable();
  showHead();
  showAttention();
  if (remember && hasAddress) history.replaceState(null, "", `#${nameOf(head)}`);
}

const linkedHead = () => everyHead.find((head) => `#${nameOf(head)}` === location.hash);

document.title = `${data.model} · headscope`;
byId("model").textContent = data.model;
byId("facts").textContent = `${data.layers} layers × ${data.heads} heads · probe: ${data.probe} · text: ${data.text}`;
byId("made-with").textContent = data.madeWith;
byId("head-link").hidden = !hasAddress;
buildMap();
buildTable();
buildAttention();
chooseHead(linkedHead() ?? table.order[0], { remember: false });
if (window === window.top) cells[state.head].focus({ preventScroll: true, focusVisible: false });

addEventListener("hashchange", () => chooseHead(linkedHead() ?? state.head, { remember: false }));
document.addEventListener("click", (event) => {
  const link = event.target.closest("a[data-head]");
  if (!link || (hasAddress && (event.ctrlKey || event.metaKey || event.shiftKey))) return;
  event.preventDefault();
  const head = Number(link.dataset.head);
  if (hasAddress && head !== state.head) {
    history.replaceState(null, "", `#${nameOf(state.head)}`); // so that Back returns to the head now shown
    history.pushState(null, "");
  }
  const inTable = byId("table").contains(link);
  if (byId("partners").contains(link)) cells[head].focus({ preventScroll: true }); // the link itself is about to go
  chooseHead(head);
  const { top } = byId("panel").getBoundingClientRect();
  if (inTable && top < 0) scrollBy(0, top - 10);
});
document.addEventListener("keydown", (event) => {
  const by = { "[": -1, "]": 1 }[event.key];
  if (by && !event.metaKey) stepThroughTable(by);
});
