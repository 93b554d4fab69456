// One frame's labels, proposals and superpixels, and the operations that paint its labels.
//
// A box is [left, top, right, bottom] in pixels, with exclusive right and bottom. A pixel is a flat index.

import { decodeRuns } from "./api.js";
import { UNLABELED, VOID } from "./edits.js";

export function mergeBoxes(box, other) {
  if (!box || !other) return box ?? other;
  return box.map((coordinate, index) => (index < 2 ? Math.min : Math.max)(coordinate, other[index]));
}

export class LabelLayer {
  proposalVersion = null;
  regions = null; // The superpixel of each pixel, once loaded.
  requestedRegionCount = null;
  regionBoxes = [];
  #labelsBeforeStroke = null;
  #strokeMask = null;
  #strokeBox = null;

  constructor(frameKey, classes, { width, height, runs, revision, revertTarget }) {
    Object.assign(this, { frameKey, classes, width, height, revision, revertTarget });
    this.labels = decodeRuns(runs, new Uint8Array(width * height));
    this.proposal = new Uint8Array(width * height).fill(UNLABELED);
    this.bounds = [0, 0, width, height];
  }

  get isPainting() {
    return this.#labelsBeforeStroke !== null;
  }

  setRegions(runs, requestedCount) {
    this.requestedRegionCount = requestedCount;
    this.regions = decodeRuns(runs, new Uint16Array(this.labels.length));
    this.regionBoxes = [];
    for (let run = 0, first = 0; run < runs.length; first += runs[run + 1], run += 2) {
      const last = first + runs[run + 1] - 1;
      const top = Math.floor(first / this.width);
      const bottom = Math.floor(last / this.width) + 1;
      const spansRows = bottom > top + 1;
      const box = (this.regionBoxes[runs[run]] ??= [this.width, top, 0, 0]);
      box[0] = Math.min(box[0], spansRows ? 0 : first % this.width);
      box[2] = Math.max(box[2], spansRows ? this.width : (last % this.width) + 1);
      box[3] = bottom;
    }
  }

  // Returns the pixel that contains a point, or -1 outside the frame.
  getPixelIndex([x, y]) {
    const isInside = x >= 0 && y >= 0 && x < this.width && y < this.height;
    return isInside ? Math.floor(y) * this.width + Math.floor(x) : -1;
  }

  getDisplayedValue(pixel, includeProposals) {
    return includeProposals && this.labels[pixel] === UNLABELED ? this.proposal[pixel] : this.labels[pixel];
  }

  // `proposed` counts unlabeled pixels with any proposal, and `proposedVoid` those among them proposed as void.
  countPixels() {
    const { labels, proposal } = this;
    let [labeled, proposed, proposedVoid] = [0, 0, 0];
    for (let pixel = 0; pixel < labels.length; pixel++) {
      if (labels[pixel] !== UNLABELED) labeled++;
      else if (proposal[pixel] === VOID) proposedVoid++;
      else if (proposal[pixel] !== UNLABELED) proposed++;
    }
    return { labeled, proposed: proposed + proposedVoid, proposedVoid };
  }

  // The paint methods must be called between `beginStroke` and `endStroke`. Each returns the box it may have changed.
  beginStroke() {
    this.#labelsBeforeStroke = this.labels.slice();
    this.#strokeMask = new Uint8Array(this.labels.length);
    this.#strokeBox = null;
  }

  // Paints every superpixel that the segment from `start` to `end` crosses.
  paintRegions(start, end, value) {
    const stepCount = Math.ceil(Math.hypot(end[0] - start[0], end[1] - start[1])) || 1;
    const crossedRegions = new Set();
    for (let step = 0; step <= stepCount; step++) {
      const pixel = this.getPixelIndex(start.map((origin, axis) => origin + ((end[axis] - origin) * step) / stepCount));
      if (pixel >= 0) crossedRegions.add(this.regions[pixel]);
    }
    let box = null;
    for (const region of crossedRegions) {
      const [left, top, right, bottom] = this.regionBoxes[region];
      for (let rowStart = top * this.width; rowStart < bottom * this.width; rowStart += this.width) {
        for (let pixel = rowStart + left; pixel < rowStart + right; pixel++) {
          if (this.regions[pixel] === region) this.#paintPixel(pixel, value);
        }
      }
      box = mergeBoxes(box, this.regionBoxes[region]);
    }
    return this.#extendStrokeBox(box);
  }

  paintLine(start, end, diameter, value) {
    // A brush covers exactly `diameter` pixels if an odd one is centered on a pixel, and an even one on a corner.
    const snap = (coordinate) => (diameter % 2 ? Math.floor(coordinate) : Math.round(coordinate) - 0.5);
    const [x0, y0, x1, y1] = [...start, ...end].map(snap);
    const [dx, dy, radius] = [x1 - x0, y1 - y0, diameter / 2];
    const left = Math.max(Math.floor(Math.min(x0, x1) - radius), 0);
    const top = Math.max(Math.floor(Math.min(y0, y1) - radius), 0);
    const right = Math.min(Math.ceil(Math.max(x0, x1) + radius) + 1, this.width);
    const bottom = Math.min(Math.ceil(Math.max(y0, y1) + radius) + 1, this.height);
    if (left >= right || top >= bottom) return null;
    const inverseSquaredLength = 1 / (dx * dx + dy * dy || 1);
    for (let y = top; y < bottom; y++) {
      for (let x = left; x < right; x++) {
        const projection = Math.min(Math.max(((x - x0) * dx + (y - y0) * dy) * inverseSquaredLength, 0), 1);
        const offsetX = x - x0 - projection * dx;
        const offsetY = y - y0 - projection * dy;
        if (offsetX * offsetX + offsetY * offsetY <= radius * radius) this.#paintPixel(y * this.width + x, value);
      }
    }
    return this.#extendStrokeBox([left, top, right, bottom]);
  }

  // Scanline flood fill of the area around `seed` that has the same label or, if unlabeled, the same proposal.
  floodFill(seed, value, includeProposals) {
    const { width, labels, proposal } = this;
    const [seedLabel, seedProposal] = [labels[seed], proposal[seed]];
    const matchesProposals = includeProposals && seedLabel === UNLABELED;
    const filled = this.#strokeMask;
    const isFillable = (pixel) =>
      !filled[pixel] && labels[pixel] === seedLabel && (!matchesProposals || proposal[pixel] === seedProposal);
    for (const stack = [seed]; stack.length; ) {
      let start = stack.pop();
      if (!isFillable(start)) continue;
      const rowStart = start - (start % width);
      let end = start + 1;
      while (start > rowStart && isFillable(start - 1)) start--;
      while (end < rowStart + width && isFillable(end)) end++;
      labels.fill(value, start, end);
      filled.fill(1, start, end);
      for (const offset of [-width, width]) {
        if (rowStart + offset < 0 || rowStart + offset >= labels.length) continue;
        for (let pixel = start + offset, wasFillable = false; pixel < end + offset; pixel++) {
          const fillable = isFillable(pixel);
          if (fillable && !wasFillable) stack.push(pixel);
          wasFillable = fillable;
        }
      }
    }
    return this.#extendStrokeBox(this.bounds);
  }

  // Paints every pixel whose label differs from `values`.
  paintLabelMap(values) {
    for (let pixel = 0; pixel < values.length; pixel++) {
      if (this.labels[pixel] !== values[pixel]) this.#paintPixel(pixel, values[pixel]);
    }
    return this.#extendStrokeBox(this.bounds);
  }

  // Returns the stroke's runs. They include painted pixels that did not change, since another tab may undo their label.
  endStroke() {
    const [before, strokeMask, labels, runs] = [this.#labelsBeforeStroke, this.#strokeMask, this.labels, []];
    const [left, top, right, bottom] = this.#strokeBox ?? [0, 0, 0, 0];
    for (let rowStart = top * this.width; rowStart < bottom * this.width; rowStart += this.width) {
      const rowEnd = rowStart + right;
      for (let end = rowStart + left; end < rowEnd; ) {
        const start = end++;
        if (!strokeMask[start]) continue;
        while (end < rowEnd && strokeMask[end] && before[end] === before[start] && labels[end] === labels[start]) end++;
        runs.push(start, end - start, before[start], labels[start]);
      }
    }
    this.#labelsBeforeStroke = this.#strokeMask = null;
    return Uint32Array.from(runs);
  }

  applyRuns(runs, isConditional) {
    for (let run = 0; run < runs.length; run += 4) {
      for (let pixel = runs[run], end = pixel + runs[run + 1]; pixel < end; pixel++) {
        if (!isConditional || this.labels[pixel] === runs[run + 2]) this.labels[pixel] = runs[run + 3];
      }
    }
  }

  #paintPixel(pixel, value) {
    this.labels[pixel] = value;
    this.#strokeMask[pixel] = 1;
  }

  #extendStrokeBox(box) {
    this.#strokeBox = mergeBoxes(this.#strokeBox, box);
    return box;
  }
}
