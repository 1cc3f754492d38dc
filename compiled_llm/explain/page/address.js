// What is shown is named in the address, as in #tab=pieces&piece=2&pass=fuse_silu_mul&side=before&node=silu_default.

// Its tab, piece, stage, side and node.
let view = {};

function addressOf({ tab, piece, stage, side, node }) {
  const parts = new URLSearchParams({ tab });
  if (lastStage) {
    parts.set("piece", piece);
    if (passStages.includes(stage)) parts.set("pass", report.stages[stage].name);
    else parts.set("graph", stage ? "final" : "traced");
    if (node && side === "before") parts.set("side", side);
    if (node) parts.set("node", node);
  }
  return `#${parts}`;
}

// Returns the view, and what the address names that this report lacks, since a link may be to another report.
function readAddress(tabs) {
  const parts = new URLSearchParams(location.hash.slice(1)), unknown = [];
  const read = (name, find) => {
    const found = parts.has(name) ? find(parts.get(name)) : undefined;
    if (parts.has(name) && found === undefined) unknown.push(`${name} "${parts.get(name).slice(0, 80)}"`);
    return found;
  };
  const tab = read("tab", (name) => tabs.find((each) => each === name)) ?? (lastStage ? "pieces" : "profile");
  if (!lastStage) return [{ tab }, unknown];
  const adds = (stage) => report.stages[stage].pieces.some((piece) => piece.nodes.some((node) => node.added));
  const stage =
    read("pass", (name) => passStages.find((each) => report.stages[each].name === name)) ??
    read("graph", (name) => new Map([["traced", 0], ["final", FINAL]]).get(name)) ??
    passStages.find(adds) ??
    FINAL;
  const piece =
    read("piece", (number) => [...lastStage.pieces.keys()].find((each) => String(each) === number)) ??
    (passStages.includes(stage) ? viewOfPass(stage).piece : 0);
  const side = parts.get("side") === "before" ? "before" : "after";
  const graph = graphsOf(piece, stage).find((each) => each.side === side);
  const node = read("node", (name) => graph && nodeNamed(graph.piece, name)?.name);
  return [{ tab, piece, stage, side, node }, unknown];
}

function go(changes) {
  location.hash = addressOf({ ...view, ...changes });
  showAddress();
}

// For a link to the view with these changes. It can be copied, or opened in a new tab, like any other.
const leadingTo = (changes) => ({
  href: addressOf({ ...view, ...changes }),
  onclick: (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    go(changes);
  },
});
const link = (changes, attributes, ...children) => html("a", { ...leadingTo(changes), ...attributes }, children);
