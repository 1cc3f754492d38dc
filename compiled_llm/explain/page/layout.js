// Places the boxes of a graph in layers, top to bottom.

const LAYER_GAP = 18, GAP = 8, MARGIN = 8;

// From the bottom up: a box goes just above its first reader, or higher if that layer is full.
function assignLayers(boxes, room) {
  const layers = [];
  const place = (box) => {
    let level = Math.max(-1, ...box.readers.map((reader) => reader.level)) + 1;
    while (layers[level] && sum([box, ...layers[level]].map(({ width }) => width + GAP)) > room) level++;
    box.level = level;
    (layers[level] ??= []).unshift(box);
    // An input stays near its readers, though all inputs come first in the graph.
    box.sources.filter((source) => !source.sources.length && source.readers.every((reader) => "level" in reader)).forEach(place);
  };
  for (const box of [...boxes].reverse()) if (!("level" in box)) place(box);
  for (const box of boxes) box.layer = layers.length - 1 - box.level;
  return layers.reverse();
}

// An edge gets a thin box in each layer that it crosses, which keeps it clear of the real ones.
function routeEdges(boxes, layers) {
  return boxes.flatMap((box) =>
    box.sources.map((source) => {
      const path = [source];
      for (let layer = source.layer + 1; layer < box.layer; layer++) {
        path.push({ layer, width: 0, height: 0, x: 0, neighbours: [] });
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
function settle(layer, room, counts) {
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
  const half = Math.max(room, sum(layer.map(({ width }) => width + GAP))) / 2;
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

// Each of `shapes` has a node, a width and a height. Edges from nodes that have no shape are left out.
function layOut(shapes, width) {
  const named = new Map(), room = width - 2 * MARGIN;
  for (const shape of shapes) {
    const box = { ...shape, x: 0, readers: [], neighbours: [] };
    box.sources = shape.node.inputs.map((name) => named.get(name)).filter(Boolean);
    box.sources.forEach((source) => source.readers.push(box));
    named.set(shape.node.name, box);
  }
  const boxes = [...named.values()], layers = assignLayers(boxes, room - 5 * GAP), edges = routeEdges(boxes, layers);
  for (let sweep = 0; sweep < 8; sweep++) {
    layers.forEach((layer, depth) => settle(layer, room, (other) => sweep > 3 || other.layer < depth));
    [...layers].reverse().forEach((layer) => settle(layer, room, (other) => sweep > 3 || other.layer > layer[0].layer));
  }
  const left = Math.min(...layers.flat().map((box) => box.x - box.width / 2)) - MARGIN;
  let top = MARGIN;
  for (const layer of layers) {
    const bottom = top + Math.max(...layer.map((box) => box.height));
    for (const box of layer) Object.assign(box, { x: box.x - left, y: top, layerBottom: bottom });
    top = bottom + LAYER_GAP;
  }
  return {
    boxes: layers.flat().filter((box) => box.node), // in reading order
    edges: edges.map(edgePath),
    width: Math.max(...layers.flat().map((box) => box.x + box.width / 2)) + MARGIN,
    height: top,
  };
}

function edgePath(path) {
  const steps = path.slice(1).map((box, index) => {
    const from = path[index], middle = box.y - LAYER_GAP / 2;
    return `V${from.layerBottom}C${from.x},${middle} ${box.x},${middle} ${box.x},${box.y}`;
  });
  return `M${path[0].x},${path[0].y + path[0].height}${steps.join("")}`;
}
