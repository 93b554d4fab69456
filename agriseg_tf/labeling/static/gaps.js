// Gaps are the connected areas of unlabeled pixels that keep a frame from being finished.

import { UNLABELED } from "./edits.js";

function forEachNeighbor({ labels, width }, pixel, callback) {
  const x = pixel % width;
  if (x > 0) callback(pixel - 1);
  if (x + 1 < width) callback(pixel + 1);
  if (pixel >= width) callback(pixel - width);
  if (pixel + width < labels.length) callback(pixel + width);
}

// Returns the bounding box of each 4-connected gap.
export function findGapBoxes(layer) {
  const { labels, width } = layer;
  const visited = new Uint8Array(labels.length);
  const [boxes, stack] = [[], []];
  const visit = (pixel) => {
    if (visited[pixel] || labels[pixel] !== UNLABELED) return;
    visited[pixel] = 1;
    stack.push(pixel);
  };
  for (let seed = labels.indexOf(UNLABELED); seed >= 0; seed = labels.indexOf(UNLABELED, seed + 1)) {
    if (visited[seed]) continue;
    const box = [Infinity, Math.floor(seed / width), 0, 0];
    visit(seed);
    while (stack.length) {
      const pixel = stack.pop();
      box[0] = Math.min(box[0], pixel % width);
      box[2] = Math.max(box[2], (pixel % width) + 1);
      box[3] = Math.max(box[3], Math.floor(pixel / width) + 1);
      forEachNeighbor(layer, pixel, visit);
    }
    boxes.push(box);
  }
  return boxes;
}

// Returns a label map in which each unlabeled pixel has the nearest label, by breadth-first search.
export function fillGapsFromNeighbors(layer) {
  const filled = layer.labels.slice();
  let frontier = [];
  for (let pixel = filled.indexOf(UNLABELED); pixel >= 0; pixel = filled.indexOf(UNLABELED, pixel + 1)) {
    forEachNeighbor(layer, pixel, (neighbor) => filled[neighbor] === UNLABELED || frontier.push(neighbor));
  }
  while (frontier.length) {
    const nextFrontier = [];
    for (const pixel of frontier) {
      forEachNeighbor(layer, pixel, (neighbor) => {
        if (filled[neighbor] !== UNLABELED) return;
        filled[neighbor] = filled[pixel];
        nextFrontier.push(neighbor);
      });
    }
    frontier = nextFrontier;
  }
  return filled;
}

export function fillGapsWithValue({ labels }, value) {
  return labels.map((label) => (label === UNLABELED ? value : label));
}
