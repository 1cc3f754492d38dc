// The Pieces section: the step as a row of pieces, and one piece at one stage of its compilation.

const pieceColour = (index) => `hsl(${(28 + 96 * index) % 360} 55% 36%)`;
const swatchOf = (index) => (lastStage.pieces[index].is_split_op ? undefined : `background:${pieceColour(index)}`);
const toPiece = (piece) => ({ piece, node: undefined });

function pipeline() {
  // For the mouse only, as the links below it lead to the same pieces.
  const drawCall = (index, position) => {
    const between = lastStage.pieces[index].is_split_op;
    const classes = ["call", between ? "between" : "", index === view.piece ? "chosen" : ""].join(" ");
    const attributes = { class: classes, style: swatchOf(index), title: `call ${position}: ${pieceName(index)}` };
    return html("span", { ...attributes, onclick: () => go(toPiece(index)) }, !between && index);
  };
  const drawKey = (piece, index) =>
    link(
      toPiece(index),
      { class: "button", "data-key": index, "aria-current": index === view.piece },
      html("span", { class: "key", style: swatchOf(index) }),
      `${pieceName(index)} ×${callsOf(index)}`,
      html("small", {}, piece.is_split_op ? " · not compiled" : ` · ${plural(operations(piece).length, "op")}`),
    );
  return html(
    "section",
    { class: "card" },
    html("div", { class: "pipeline", "aria-hidden": true }, lastStage.calls.map(drawCall)),
    html("div", { class: "row" }, choices("Pieces", lastStage.pieces.map(drawKey)), note("One step, left to right. Pieces of one colour share their code.")),
  );
}

function stageChoices() {
  const drawStage = (stage, ...label) =>
    link({ stage, node: undefined }, { class: "button", "data-key": stage, "aria-current": stage === view.stage }, label);
  const dot = () => html("span", { class: "dot", role: "img", "aria-label": "changes this piece", title: "changes this piece" });
  const passes = passStages.map((stage) => drawStage(stage, report.stages[stage].name, pieceAt(view.piece, stage).changed && dot()));
  return choices("Passes", drawStage(0, html("b", {}, "As traced")), passes, drawStage(FINAL, html("b", {}, "Final graph")));
}

// What the stage did to the piece, or why it did nothing.
function verdict() {
  const { piece, stage } = view;
  if (stage === 0) return "The piece as it was traced, before any pass.";
  if (stage === FINAL) {
    const count = passStages.filter((each) => pieceAt(piece, each).changed).length;
    return count ? `The piece as it runs, after the changes of ${plural(count, "pass", "passes")}.` : "The piece as it runs. No pass changed it.";
  }
  const { matches, near_misses } = report.stages[stage];
  const links = (pieces) => pieces.map((other, at) => [at > 0 && ", ", link(toPiece(other), {}, pieceName(other))]);
  const describeMiss = (miss) => {
    const pieces = piecesWithMiss(stage, miss), here = pieces.includes(piece);
    if (matches && !here) return null;
    return [" ", here && [tag("miss", "near miss"), " "], sentence(miss.reason), !here && pieces.length > 0 && [" See ", links(pieces), "."]];
  };
  const elsewhere = !pieceAt(piece, stage).changed && piecesChangedBy(stage);
  return [
    html("b", {}, matches ? `${plural(matches, "match", "matches")} in the whole model.` : "No match."),
    matches > 0 && elsewhere && [" This piece is unchanged", elsewhere.length > 0 && ["; the pass changes ", links(elsewhere)], "."],
    near_misses.map(describeMiss),
    !matches && !near_misses.length && ` ${NO_PATTERN}`,
  ];
}

function graphCard(graph) {
  const changed = graph.piece.nodes.filter((node) => node[graph.change]).length;
  const heading = [`${graph.title}: ${plural(operations(graph.piece).length, "op")} `, changed > 0 && tag(graph.change, `${changed} ${graph.change}`)];
  return html("section", { class: "card graph" }, html("h2", {}, heading));
}

function piecesSection() {
  return [
    pipeline(),
    stageChoices(),
    html("div", { class: "row verdict" }, html("p", { id: "verdict" }, verdict()), zoomControls()),
    html("div", { class: "workbench" }, html("div", { class: "graphs" }, graphsOf(view.piece, view.stage).map(graphCard)), html("aside", { class: "card", "aria-label": "Details" })),
  ];
}

// Once the section is in the page, since each graph is laid out for the width of its card.
function drawGraphs() {
  const misses = report.stages[view.stage]?.near_misses ?? [];
  const [culprits, others] = ["culprits", "others"].map((kind) => misses.flatMap((miss) => namesIn(miss[kind], view.piece, view.stage)));
  graphsOf(view.piece, view.stage).forEach((graph, index) => {
    const missMark = ({ name }) => graph.side === "after" && (culprits.includes(name) ? "miss" : others.includes(name) && "near");
    const marksOf = (node) => [node[graph.change] && graph.change, missMark(node)].filter(Boolean);
    const holder = document.querySelectorAll(".graph")[index];
    const drawing = drawGraph(graph, marksOf, Math.min(640, holder.clientWidth - 28));
    holder.querySelector(".drawing")?.remove();
    holder.append(drawing);
    const first = drawing.querySelector(".added, .removed") ?? drawing.querySelector(".miss");
    if (first) {
      reveal(first);
      makeTabStop(drawing, first);
    }
  });
}

function showNode(isNewGraph) {
  document.querySelector(".node[aria-current]")?.removeAttribute("aria-current");
  const graph = graphsOf(view.piece, view.stage).find(({ side }) => side === view.side);
  showDetails(graph?.piece, view.node && nodeNamed(graph.piece, view.node));
  const drawing = document.querySelector(`.drawing[data-side=${view.side}]`);
  const element = drawing && membersOf(drawing).find((member) => member.dataset.key === view.node);
  if (!element) return;
  element.setAttribute("aria-current", true);
  makeTabStop(drawing, element);
  if (isNewGraph) reveal(element);
  element.scrollIntoView({ block: "nearest", inline: "nearest" });
}
