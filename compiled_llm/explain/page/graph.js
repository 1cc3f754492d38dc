// Draws a piece's graph. Weights and sizes get no boxes: an op that reads a weight is captioned with its layer.

const LINE_HEIGHT = 15, LETTER_WIDTH = 7.25, SMALL_LETTER_WIDTH = 6.65, LONGEST_LINE = 36;
const ZOOMS = [0.5, 0.75, 1, 1.25, 1.5, 2];
let zoom = 1;

const isDrawn = (node) => !["state", "size"].includes(node.role);
const shortValue = (node) => node.value.replace(/float(\d+)/g, "f$1");
const clipped = (text) => (text.length > LONGEST_LINE ? `${text.slice(0, LONGEST_LINE - 1)}…` : text);

function shapeOf(piece, node) {
  const title = shortOp(node);
  const captions = [layerOf(piece, node), shortValue(node)].filter(Boolean).map(clipped);
  const widths = [title.length * LETTER_WIDTH, ...captions.map((text) => text.length * SMALL_LETTER_WIDTH)];
  return { node, title, captions, width: Math.max(...widths) + 14, height: (captions.length + 1) * LINE_HEIGHT + 8 };
}

// `marksOf` gives a node's marks, such as "removed". The layout aims for the width `room`.
function drawGraph({ piece, side, title }, marksOf, room) {
  const { boxes, edges, width, height } = layOut(piece.nodes.filter(isDrawn).map((node) => shapeOf(piece, node)), room);
  const drawBox = (box) => {
    const { node } = box, marks = marksOf(node);
    const attributes = {
      ...leadingTo({ side, node: node.name }),
      class: ["node", node.kind, ...marks].join(" "),
      "data-key": node.name,
      "aria-label": [box.title, ...box.captions, ...marks].join(", "),
      transform: `translate(${box.x},${box.y})`,
    };
    return svg(
      "a",
      attributes,
      svg("rect", { x: -box.width / 2, width: box.width, height: box.height, rx: 6 }),
      svg("text", { y: LINE_HEIGHT + 1 }, box.title),
      box.captions.map((text, line) => svg("text", { y: (line + 2) * LINE_HEIGHT + 1, class: "caption" }, text)),
    );
  };
  const picture = svg(
    "svg",
    { viewBox: `0 0 ${width} ${height}`, style: `--width:${width}px`, role: "none" },
    svg("path", { d: edges.join(""), class: "edge" }),
    boxes.map(drawBox),
  );
  return group(`Nodes: ${title}`, html("div", { class: "drawing", "data-side": side }, picture));
}

// Keeps the middle of each drawing where it is.
function setZoom(factor) {
  const drawings = [...document.querySelectorAll(".drawing")];
  const middles = drawings.map((each) => [each.scrollLeft + each.clientWidth / 2, each.scrollTop + each.clientHeight / 2]);
  document.body.style.setProperty("--zoom", factor);
  drawings.forEach((each, index) => {
    const [x, y] = middles[index].map((middle) => (middle * factor) / zoom);
    each.scrollTo(x - each.clientWidth / 2, y - each.clientHeight / 2);
  });
  zoom = factor;
}

function zoomControls() {
  const button = (label, text, next) => {
    const onclick = () => {
      setZoom(next() ?? zoom);
      reset.textContent = percent(zoom);
    };
    return html("button", { "data-key": label, "aria-label": label, title: label, onclick }, text);
  };
  const reset = button("Reset the zoom", percent(zoom), () => 1);
  const step = (by) => () => ZOOMS[ZOOMS.indexOf(zoom) + by];
  return choices("Zoom", button("Zoom out", "−", step(-1)), reset, button("Zoom in", "+", step(1)));
}

// Scrolls the drawing alone, so that the node is a third of the way down.
function reveal(element) {
  const drawing = element.closest(".drawing"), frame = drawing.getBoundingClientRect(), box = element.getBoundingClientRect();
  drawing.scrollBy(box.left + box.width / 2 - frame.left - frame.width / 2, box.top - frame.top - frame.height / 3);
}
