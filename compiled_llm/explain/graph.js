// Draws a piece's graph in layers, top to bottom.

const BOX_HEIGHT = 34, LAYER_HEIGHT = 52, LAYER_WIDTH = 420, GAP = 10, LETTER_WIDTH = 6.7, MARGIN = 10;

const shortOp = (node) =>
  node.kind === "call_function"
    ? node.op.replace(/^(aten|compiled_llm)\./, "").replace(/\.(Tensor|Scalar|dim|int)\w*$/, "") + node.fused
    : node.op.replace(/^(model\.)*(layers\.\d+\.)?/, "");
const shortValue = (node) => node.value.replace(/float(\d+)/g, "f$1").replace(/^\[(.{30}).+/, "[$1…");

// From the bottom up: a box goes just above its first reader, or higher if that layer is full.
function assignLayers(boxes) {
  const layers = [];
  for (const box of [...boxes].reverse()) {
    let height = Math.max(-1, ...box.readers.map((reader) => reader.height)) + 1;
    while (layers[height] && sum([box, ...layers[height]].map(({ width }) => width + GAP)) > LAYER_WIDTH) height++;
    box.height = height;
    (layers[height] ??= []).unshift(box);
  }
  for (const box of boxes) box.layer = layers.length - 1 - box.height;
  return layers.reverse();
}

// An edge gets a thin box in each layer that it crosses, which keeps it clear of the real ones.
function routeEdges(boxes, layers) {
  return boxes.flatMap((box) =>
    box.sources.map((source) => {
      const path = [source];
      for (let layer = source.layer + 1; layer < box.layer; layer++) {
        path.push({ layer, width: 0, x: 0, neighbours: [] });
        layers[layer].push(path.at(-1));
      }
      path.push(box);
      path.slice(1).forEach((lower, index) => {
        lower.neighbours.push(path[index]);
        path[index].neighbours.push(lower);
      });
      return path;
    }),
  );
}

// Moves each box towards its neighbours, and pushes overlapping ones apart, within the width if they fit.
function settle(layer, counts) {
  for (const box of layer) {
    const near = box.neighbours.filter(counts);
    box.wish = near.length ? sum(near.map((other) => other.x)) / near.length : box.x;
  }
  layer.sort((a, b) => a.wish - b.wish);
  let edge = -Infinity;
  for (const box of layer) {
    box.x = Math.max(box.wish, edge + box.width / 2);
    edge = box.x + box.width / 2 + GAP;
  }
  const drift = sum(layer.map((box) => box.x - box.wish)) / layer.length;
  const half = Math.max(LAYER_WIDTH, sum(layer.map(({ width }) => width + GAP))) / 2;
  let [left, right] = [-half, half];
  for (const box of layer) {
    box.x = Math.max(box.x - drift, left + box.width / 2);
    left = box.x + box.width / 2 + GAP;
  }
  for (const box of [...layer].reverse()) {
    box.x = Math.min(box.x, right - box.width / 2);
    right = box.x - box.width / 2 - GAP;
  }
}

function layOut(nodes) {
  const named = new Map();
  for (const node of nodes) {
    const letters = Math.max(shortOp(node).length, 0.84 * shortValue(node).length);
    const box = { node, width: letters * LETTER_WIDTH + 16, x: 0, readers: [], neighbours: [] };
    box.sources = node.inputs.map((name) => named.get(name));
    box.sources.forEach((source) => source.readers.push(box));
    named.set(node.name, box);
  }
  const boxes = [...named.values()], layers = assignLayers(boxes), edges = routeEdges(boxes, layers);
  for (let sweep = 0; sweep < 8; sweep++) {
    layers.forEach((layer, depth) => settle(layer, (other) => sweep > 3 || other.layer < depth));
    [...layers].reverse().forEach((layer) => settle(layer, (other) => sweep > 3 || other.layer > layer[0].layer));
  }
  const left = Math.min(...layers.flat().map((box) => box.x - box.width / 2)) - MARGIN;
  for (const box of layers.flat()) Object.assign(box, { x: box.x - left, y: MARGIN + box.layer * LAYER_HEIGHT });
  const width = Math.max(...layers.flat().map((box) => box.x + box.width / 2)) + MARGIN;
  return { boxes, edges, width, height: layers.length * LAYER_HEIGHT + MARGIN };
}

function edgePath([first, ...rest]) {
  const bend = (LAYER_HEIGHT - BOX_HEIGHT) / 2;
  const steps = rest.map((box, index) => {
    const from = index ? rest[index - 1] : first;
    const through = box.node ? "" : `v${BOX_HEIGHT}`;
    return `C${from.x},${box.y - bend} ${box.x},${box.y - bend} ${box.x},${box.y}${through}`;
  });
  return `M${first.x},${first.y + BOX_HEIGHT}${steps.join("")}`;
}

// `change` is "removed" or "added": the nodes to highlight.
function drawGraph(nodes, change, select) {
  const { boxes, edges, width, height } = layOut(nodes);
  const drawBox = ({ node, x, y, width }) => {
    const classes = ["node", node.kind, node[change] ? change : ""].join(" ");
    const group = svg(
      "g",
      { class: classes, transform: `translate(${x},${y})`, ...pressable(() => select(node, group)) },
      svg("title", {}, node.call ?? node.op),
      svg("rect", { x: -width / 2, width, height: BOX_HEIGHT, rx: 6 }),
      svg("text", { y: node.value ? 14 : 21 }, shortOp(node)),
      svg("text", { y: 27, class: "value" }, shortValue(node)),
    );
    return group;
  };
  return svg(
    "svg",
    { viewBox: `0 0 ${width} ${height}`, style: `max-width:${width}px;min-width:${0.7 * width}px` },
    edges.map((path) => svg("path", { d: edgePath(path), class: "edge" })),
    boxes.map(drawBox),
  );
}
