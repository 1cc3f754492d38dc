// The pipeline, and each piece before and after each pass.

const lastStage = report.stages.at(-1);
const view = { piece: 0, stage: report.stages.length - 1 };
const pieceColour = (index) => `hsl(${(28 + 96 * index) % 360} 52% 48%)`;
const callsOf = (index) => lastStage.calls.filter((piece) => piece === index).length;
const operations = (piece) => piece.nodes.filter((node) => node.kind === "call_function");
const pieceName = (index) =>
  lastStage.pieces[index].is_split_op ? operations(lastStage.pieces[index]).map(shortOp).join(", ") : `piece ${index}`;

// What the final piece `index` was at an earlier stage.
function pieceAt(index, stage) {
  for (let later = report.stages.length - 1; later > stage; later--) index = report.stages[later].pieces[index].parent;
  return report.stages[stage].pieces[index];
}

function changesIn(index, stage) {
  const removed = pieceAt(index, stage - 1).nodes.filter((node) => node.removed);
  return removed.length + pieceAt(index, stage).nodes.filter((node) => node.added).length;
}

function showPiece(changes) {
  Object.assign(view, changes);
  show("Pieces");
}

function showPass(stage) {
  const changed = lastStage.pieces.map((_, index) => index).filter((index) => changesIn(index, stage));
  showPiece({ stage, piece: changed.sort((a, b) => callsOf(b) - callsOf(a))[0] ?? view.piece });
}

function pipeline() {
  const drawCall = (index, position) => {
    const between = lastStage.pieces[index].is_split_op;
    const attributes = {
      class: between ? "call between" : "call",
      style: between ? "" : `background:${pieceColour(index)}`,
      title: `call ${position}: ${pieceName(index)}`,
      "aria-pressed": index === view.piece,
      onclick: () => showPiece({ piece: index }),
    };
    return html("button", attributes, between ? "" : index);
  };
  const drawKey = (piece, index) =>
    html(
      "button",
      { "aria-pressed": index === view.piece, onclick: () => showPiece({ piece: index }) },
      html("span", piece.is_split_op ? { class: "key between" } : { class: "key", style: `background:${pieceColour(index)}` }),
      `${pieceName(index)} ×${callsOf(index)}`,
      html("small", {}, piece.is_split_op ? " not compiled" : ` ${plural(operations(piece).length, "op")}`),
    );
  return card(
    "One step, left to right. Pieces of one colour share their code",
    html("div", { class: "pipeline" }, lastStage.calls.map(drawCall)),
    html("div", { class: "choices" }, lastStage.pieces.map(drawKey)),
  );
}

// The node in the final piece that does this one's work: itself, or what a later pass put in its place.
function finalNode(node, stage) {
  for (let later = stage + 1; node && later < report.stages.length; later++) {
    const before = pieceAt(view.piece, later - 1).nodes, after = pieceAt(view.piece, later).nodes;
    // A replacement takes the source lines of the last node that it replaces.
    const replacing = (old) =>
      after.find((other) => other.added && String(other.stack) === String(old.stack));
    const gone = before.slice(before.indexOf(node)).filter((old) => old.removed);
    const kept = (old) => after.find((other) => other.origin === old.origin);
    const rewritten = (old) => old.removed && kept(old);
    // A node that is rewritten in place takes over the work that only it reads, or else the work after it.
    const intoReader = (old) => {
      const readers = before.filter((other) => other.inputs.includes(old.name));
      return readers.length === 1 && readers[0].removed && (kept(readers[0]) ?? intoReader(readers[0]));
    };
    const intoInput = (old) => before.filter((other) => old.inputs.includes(other.name)).map(rewritten).find(Boolean);
    node = kept(node) ?? (node.removed ? intoReader(node) || intoInput(node) || gone.map(replacing).find(Boolean) : undefined);
  }
  return node;
}

function sourceOf(node) {
  if (!node.stack?.length) return note(node.kind === "call_function" ? "No source line was recorded." : "Not an op, so it has no line.");
  const holder = html("div");
  const choose = (place) => {
    const { text, first, line } = report.excerpts[place];
    const frames = node.stack.map((other) => choice(other.split("/").at(-1), other === place, () => choose(other)));
    holder.replaceChildren(html("div", { class: "choices small" }, frames), code(place), listing(text, first, line));
    centreMarks(holder);
  };
  choose(node.place ?? node.stack[0]);
  return holder;
}

function codeOf(node, stage) {
  const variants = report.code.filter((variant) => variant.piece === view.piece);
  if (!variants.length) return note("None: this piece's ops are called as they are.");
  const final = node?.origin && finalNode(node, stage), holder = html("div");
  const choose = (chosen) => {
    const line = chosen.lines[final?.name];
    const ranges = variants.map((v) => choice(`${v.low}–${v.high} tokens`, v === chosen, () => choose(v)));
    const remark = !node?.origin ? "" : !line ? "It needs no code of its own." : shortOp(final) !== shortOp(node) ? `Became ${shortOp(final)}.` : "";
    holder.replaceChildren(html("div", { class: "choices small" }, ranges, note(remark)), listing(chosen.source, 1, line));
    centreMarks(holder);
  };
  choose(variants.at(-1));
  return holder;
}

function centreMarks(holder) {
  for (const mark of holder.querySelectorAll(".marked")) {
    mark.parentNode.scrollTop = mark.offsetTop - mark.parentNode.clientHeight / 3;
  }
}

function piecesSection() {
  const details = html("aside", { class: "card" }), stage = report.stages[view.stage];
  const describe = (node, at) => {
    details.replaceChildren(
      html("h2", {}, node ? code(node.call ?? node.op) : "Click a node"),
      note(node?.value ?? ""),
      ...(node ? [html("h3", {}, "In the model"), html("div", { id: "source" }, sourceOf(node))] : []),
      html("h3", {}, "Generated code"),
      html("div", { id: "generated" }, codeOf(node, at)),
    );
    centreMarks(details);
  };
  const drawing = (title, at, change) => {
    const piece = pieceAt(view.piece, at);
    const select = (node, group) => {
      document.querySelector(".node.selected")?.classList.remove("selected");
      group.classList.add("selected");
      describe(node, at);
    };
    const changed = piece.nodes.filter((node) => node[change]).length;
    const heading = [`${title}: ${plural(operations(piece).length, "op")} `, changed > 0 && html("span", { class: `tag ${change}` }, `${changed} ${change}`)];
    return html("section", { class: "card" }, html("h2", {}, heading), html("div", { class: "drawing" }, drawGraph(piece.nodes, change, select)));
  };
  const passes = report.stages.slice(1).map((other, index) =>
    choice(
      [other.name, changesIn(view.piece, index + 1) > 0 && html("span", { class: "dot", title: "changes this piece" })],
      index + 1 === view.stage,
      () => showPiece({ stage: index + 1 }),
    ),
  );
  describe(null, view.stage);
  const drawings = view.stage ? [drawing("Before", view.stage - 1, "removed"), drawing("After", view.stage, "added")] : [drawing("As traced", 0, "added")];
  return [
    pipeline(),
    html("div", { class: "choices", id: "passes" }, passes, view.stage > 0 && note(`${plural(stage.matches, "match", "matches")} in the whole model`)),
    html("div", { class: "workbench" }, drawings, details),
  ];
}

// Brings the first rewrite into view, and selects it.
function focusRewrite() {
  for (const drawing of document.querySelectorAll(".drawing")) {
    const changed = drawing.querySelector(".added, .removed");
    if (!changed) continue;
    const frame = drawing.getBoundingClientRect(), node = changed.getBoundingClientRect();
    drawing.scrollBy(node.left + node.width / 2 - frame.left - frame.width / 2, node.top - frame.top - 170);
  }
  document.querySelector(".node.added")?.dispatchEvent(new Event("click"));
}
