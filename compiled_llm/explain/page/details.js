// Beside the graphs: the kernels that do a node's work, their code, and the node's line in the model.

// The step sizes whose code is shown, where a piece was compiled for several.
let shownRange = { high: Math.max(...report.code.map((variant) => variant.high)) };

const isBookkeeping = (line) => /^\s*(#|del |assert_|\w+ = (buf|arg)\w+$)/.test(line);

function scrollable(name, element) {
  return fill(element, { tabindex: 0, role: "region", "aria-label": name }, []);
}

function scrollToMarks(holder) {
  for (const mark of holder.querySelectorAll(".marked, .entry")) {
    const spare = Math.max(0, mark.parentNode.clientHeight - mark.offsetHeight);
    mark.parentNode.scrollTop = mark.offsetTop - (mark.matches(".marked") ? spare / 3 : 0);
  }
}

// A part of the details that has choices of its own. `draw` gets the current one, and a function that makes another.
function panel(id, first, draw) {
  const holder = html("div", { id, class: "panel" });
  const choose = (chosen) => {
    keepingFocus(() => replace(holder, draw(chosen, choose)));
    scrollToMarks(holder);
  };
  return replace(holder, draw(first, choose));
}

function sourcePanel(node) {
  const heading = html("h3", {}, "In the model");
  if (!node.stack.length) return html("div", { id: "source" }, heading, note("No source line was recorded."));
  return panel("source", node.place ?? node.stack[0], (place, choose) => {
    const { text, first, line } = report.excerpts[place];
    const frame = (other) => fill(choice(other, other.split("/").at(-1), other === place, () => choose(other)), { title: other }, []);
    return [
      heading,
      choices("Calls that made the node", [...new Set(node.stack)].map(frame)),
      scrollable(place, listing(text, first, (number) => (number === line ? "marked" : ""))),
    ];
  });
}

function whyNoKernel(node) {
  if (!node.needs_code) return "No kernel: it is a view, a size or an allocation, so it computes nothing.";
  if (!node.done_by.length) return "No kernel: a pass removed it, and nothing took over its work.";
  return "No kernel: Inductor names it in none, as when it has nothing to do or nothing reads it.";
}

function codePanel(node) {
  const variants = report.code.filter((variant) => variant.piece === view.piece);
  return panel("generated", 0, (index, choose) => {
    const kernels = node ? kernelsOf(node, shownRange) : [], kernel = kernels[index], own = variantOf(view.piece, shownRange);
    const variant = kernel ? kernel.variant : own;
    const kernelChoice = ({ label, layer, piece }, at) => {
      const where = [layer, piece !== view.piece && `in ${pieceName(piece)}`].filter(Boolean);
      return choice(at, [label, where.length > 0 && html("small", {}, ` ${where.join(" ")}`)], at === index, () => choose(at));
    };
    const rangeChoice = (each, at) => {
      const onclick = () => {
        shownRange = each;
        choose(0);
      };
      return choice(at, each.low === each.high ? plural(each.low, "token") : `${each.low}–${each.high} tokens`, each === own, onclick);
    };
    const classOf = (number, line) =>
      number === kernel?.line ? "marked" : !kernel && line.includes("def call(") ? "entry" : isBookkeeping(line) ? "faint" : "";
    return [
      html("h3", {}, !node ? "Generated code" : kernels.length > 1 ? `Its work is split among ${kernels.length} kernels` : "Runs in"),
      node && (kernel ? choices("Kernels", kernels.map(kernelChoice)) : note(whyNoKernel(node))),
      variants.length > 1 && choices("Step sizes", variants.map(rangeChoice)),
      variant ? scrollable("Generated code", listing(variant.source, 1, classOf)) : note("No code is generated: this piece's ops are called as they are."),
    ];
  });
}

function showDetails(piece, node) {
  const aside = document.querySelector("aside");
  aside.classList.toggle("open", Boolean(node));
  const close = link({ node: undefined }, { class: "button", "aria-label": "Close the details", title: "Close (Esc)" }, "×");
  const weights = node ? weightsOf(piece, node).map((weight) => weight.op) : [];
  const about = node
    ? [html("h2", {}, code(node.call ?? node.op)), close, note(node.value, weights.length > 0 && ` · reads ${weights.join(", ")}`)]
    : html("h2", {}, "Choose a node to see where its work is done");
  const panels = !node ? codePanel() : isOp(node) ? [codePanel(node), sourcePanel(node)] : note("It is not an op, but a value that enters or leaves the piece.");
  replace(aside, html("div", { class: "about" }, about), panels);
  scrollToMarks(aside);
}
