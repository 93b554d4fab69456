// Repairs of a whole mask. A repair is { description, transform }, where `transform` maps a layer to a new label map.

import { dataset } from "./api.js";
import { formatCount } from "./dom.js";
import { VOID } from "./edits.js";

// `getSource` maps an output pixel (x, y) to the input pixel; `right` and `bottom` are the last column and row.
const REORIENTATIONS = {
  flip_horizontal: { description: "flip left to right", getSource: (x, y, right) => [right - x, y] },
  flip_vertical: { description: "flip top to bottom", getSource: (x, y, right, bottom) => [x, bottom - y] },
  rotate_180: { description: "rotate by 180°", getSource: (x, y, right, bottom) => [right - x, bottom - y] },
  rotate_clockwise: { description: "rotate clockwise", getSource: (x, y, right) => [y, right - x], needsSquare: true },
  rotate_counterclockwise: {
    description: "rotate anticlockwise",
    getSource: (x, y, right) => [right - y, x],
    needsSquare: true,
  },
  transpose: { description: "flip along the diagonal", getSource: (x, y) => [y, x], needsSquare: true },
};

// Output pixels whose source is outside the frame become void.
function resampleLabels({ labels, width, height }, getSource) {
  const output = new Uint8Array(labels.length).fill(VOID);
  for (let y = 0; y < height; y++) {
    for (let x = 0; x < width; x++) {
      const [sourceX, sourceY] = getSource(x, y, width - 1, height - 1);
      const isInside = sourceX >= 0 && sourceY >= 0 && sourceX < width && sourceY < height;
      if (isInside) output[y * width + x] = labels[sourceY * width + sourceX];
    }
  }
  return output;
}

function createSwap(firstName, secondName) {
  const [first, second] = [firstName, secondName].map((name) => {
    const index = dataset.classes.findIndex((entry) => entry.name === name);
    if (index < 0) throw new Error(`The dataset has no class named '${name}'.`);
    return index;
  });
  return {
    description: `swap ${firstName} and ${secondName}`,
    transform: ({ labels }) => labels.map((label) => (label === first ? second : label === second ? first : label)),
  };
}

function createShift(dx, dy, { width, height }) {
  if (!Number.isInteger(dx) || !Number.isInteger(dy) || Math.abs(dx) >= width || Math.abs(dy) >= height) {
    throw new Error(`A shift must be an integer number of pixels, smaller than the frame (${width}×${height}).`);
  }
  const moves = [
    dx && `${formatCount(Math.abs(dx), "pixel")} ${dx > 0 ? "right" : "left"}`,
    dy && `${formatCount(Math.abs(dy), "pixel")} ${dy > 0 ? "down" : "up"}`,
  ];
  return {
    description: `move ${moves.filter(Boolean).join(" and ") || "0 pixels"} (the uncovered strip becomes void)`,
    transform: (layer) => resampleLabels(layer, (x, y) => [x - dx, y - dy]),
  };
}

// `parameters` has `repair`, with `first` and `second` for "swap" or `dx` and `dy` for "shift".
// Throws if they do not describe a repair that applies to `layer`.
export function createRepair({ repair, first, second, dx = 0, dy = 0 }, layer) {
  if (repair === "swap") return createSwap(first, second);
  if (repair === "shift") return createShift(Number(dx), Number(dy), layer);
  if (!Object.hasOwn(REORIENTATIONS, repair)) throw new Error(`There is no repair named '${repair}'.`);
  const { description, getSource, needsSquare } = REORIENTATIONS[repair];
  if (needsSquare && layer.width !== layer.height) throw new Error(`Only a square mask can ${description}.`);
  return { description, transform: (target) => resampleLabels(target, getSource) };
}
