// Questions about the report's graphs. Stage 0 is the trace, each later one follows a pass, and FINAL stands for the last.

const lastStage = report.stages.at(-1), FINAL = report.stages.length;
const passStages = [...report.stages.keys()].slice(1);
const NO_PATTERN = "It found nothing to change, and has no pattern to compare with.";

const isOp = (node) => node.kind === "call_function";
const operations = (piece) => piece.nodes.filter(isOp);
const callsOf = (index) => lastStage.calls.filter((piece) => piece === index).length;
const shortOp = (node) =>
  isOp(node) ? node.op.replace(/^(aten|compiled_llm)\./, "").replace(/\.(Tensor|Scalar|dim|int)\w*$/, "") + node.fused : node.op;
const pieceName = (index) =>
  lastStage.pieces[index].is_split_op ? operations(lastStage.pieces[index]).map(shortOp).join(", ") : `piece ${index}`;
const nodeNamed = (piece, name) => piece.nodes.find((node) => node.name === name);
const weightsOf = (piece, node) =>
  node.inputs.map((name) => nodeNamed(piece, name)).filter((input) => input.role === "state");
const layerOf = (piece, node) =>
  weightsOf(piece, node)[0]?.op.replace(/^(.*?\.\d+\.|(model\.)*)/, "").replace(/(\.matrix)?\.weight$/, "");

// The number that the final piece `index` had at an earlier stage.
function numberAt(index, stage) {
  for (let later = FINAL - 1; later > stage; later--) index = report.stages[later].pieces[index].parent;
  return index;
}

const pieceAt = (index, stage) => (report.stages[stage] ?? lastStage).pieces[numberAt(index, stage)];
const mostCalledFirst = (indices) => [...indices].sort((a, b) => callsOf(b) - callsOf(a));
const piecesChangedBy = (stage) => [...lastStage.pieces.keys()].filter((index) => pieceAt(index, stage).changed);
// Of pairs of a piece at `stage` and a node's name, the names in the final piece `index`.
const namesIn = (pairs, index, stage) => pairs.filter(([piece]) => piece === numberAt(index, stage)).map(([, name]) => name);
const piecesWithMiss = (stage, miss) => [...lastStage.pieces.keys()].filter((index) => namesIn(miss.culprits, index, stage).length);

function viewOfMiss(stage, miss) {
  const [piece = view.piece] = mostCalledFirst(piecesWithMiss(stage, miss));
  return { tab: "pieces", piece, stage, side: "after", node: namesIn(miss.culprits, piece, stage)[0] };
}

// The piece in which the pass has most to show.
function viewOfPass(stage) {
  const missed = report.stages[stage].near_misses.map((miss) => piecesWithMiss(stage, miss));
  const [piece = 0] = mostCalledFirst([piecesChangedBy(stage), ...missed].find((pieces) => pieces.length) ?? []);
  return { tab: "pieces", piece, stage, node: undefined };
}

// The graphs to draw: two if the pass changed the piece, else one.
function graphsOf(piece, stage) {
  const only = (title) => [{ side: "after", title, piece: pieceAt(piece, stage) }];
  if (stage === 0) return only("As traced");
  if (stage === FINAL) return only("Final graph");
  if (!pieceAt(piece, stage).changed) return only("Unchanged");
  return [
    { side: "before", title: "Before", piece: pieceAt(piece, stage - 1), change: "removed" },
    { side: "after", title: "After", piece: pieceAt(piece, stage), change: "added" },
  ];
}

// A piece's code for a range of step sizes. The ranges of two pieces can differ.
function variantOf(piece, { low, high }) {
  const serving = report.code.filter((each) => each.piece === piece && each.low <= high && high <= each.high);
  return serving.find((each) => each.low === low) ?? serving[0];
}

// The kernels that do a node's work. `place` tells one from another: it is a line of code, if there is any.
function kernelsOf(node, range) {
  const found = new Map();
  for (const [piece, name] of node.done_by) {
    const graph = lastStage.pieces[piece], final = nodeNamed(graph, name), variant = variantOf(piece, range);
    const maker = final.op === "getitem" ? nodeNamed(graph, final.inputs[0]) : final;
    const add = (place, kernel) => found.set(`${piece} ${place}`, { piece, variant, ...kernel });
    const ownCall = { label: shortOp(maker), layer: layerOf(graph, maker) };
    if (!variant && maker.needs_code) add(maker.name, ownCall);
    for (const { name: callee, line } of variant?.kernels[name] ?? []) {
      add(line, { line, ...(callee.includes(maker.op) ? ownCall : { label: callee }) });
    }
  }
  return [...found.values()];
}
