// Draws a LabelLayer over its image. The overlay is rendered in screen pixels, so borders and stripes stay sharp at any
// zoom, and the cost does not depend on the frame size.

import { clamp } from "./dom.js";
import { UNLABELED, VOID } from "./edits.js";
import { mergeBoxes } from "./label_layer.js";

const MAX_ZOOM = 40;
// Both periods must be powers of two. Void is drawn as a checkerboard, so that it looks like no class.
const STRIPE_PERIOD = 8;
const CHECKER_SIZE = 8;
// Colors are ABGR. Superpixel borders alternate between light and dark, to be visible on any image.
const BORDER_COLORS = Int32Array.of(0x80ffffff, 0x70000000);
const HOVERED_BORDER_COLOR = 0xff00e0ff;
const HOVERED_FILL_COLOR = 0x50ffffff;
const GAP_COLOR = 0xb0ff00ff;
// A gap smaller than this on screen gets a ring of this diameter.
const GAP_RING_PIXELS = 18;

export class FrameView {
  layer = null;
  opacity = 0.6;
  showsProposals = true;
  showsRegions = true;
  #gapBoxes = null;
  #hoveredRegion = -1;
  #dirtyBox = null; // The box of the frame to redraw, or "all".
  #isFitted = true;
  #previousBounds = ""; // The zoom is kept between frames of equal size.

  constructor(stage, image, canvas) {
    Object.assign(this, { stage, image, canvas, context: canvas.getContext("2d"), scale: 1, left: 0, top: 0 });
    this.#resizeCanvas();
    new ResizeObserver(() => this.#resizeCanvas()).observe(stage);
  }

  showLayer(layer) {
    this.layer = layer;
    this.#hoveredRegion = -1;
    this.image.hidden = !layer;
    this.invalidate();
    if (!layer) return;
    const parseAsBgr = (hex) => parseInt(hex.slice(5) + hex.slice(3, 5) + hex.slice(1, 3), 16);
    this.classColors = layer.classes.map(({ color }, value) => [value, parseAsBgr(color)]);
    if (this.#isFitted || this.#previousBounds !== `${layer.bounds}`) this.fitFrame();
    this.#previousBounds = `${layer.bounds}`;
  }

  // Highlights the gaps with these bounding boxes, or none for null.
  highlightGaps(boxes) {
    if (boxes !== this.#gapBoxes) this.invalidate();
    this.#gapBoxes = boxes;
  }

  highlightRegion(region) {
    if (region === this.#hoveredRegion) return;
    for (const changed of [this.#hoveredRegion, region]) this.invalidate(this.layer.regionBoxes[changed] ?? null);
    this.#hoveredRegion = region;
  }

  fitFrame() {
    const { width, height } = this.layer ?? this.canvas;
    this.scale = Math.min(this.canvas.width / width, this.canvas.height / height);
    this.#setOffset((this.canvas.width - width * this.scale) / 2, (this.canvas.height - height * this.scale) / 2);
    this.#isFitted = true;
  }

  // Zooms about a point in stage coordinates.
  zoomBy(factor, [x, y] = [this.canvas.width / 2, this.canvas.height / 2]) {
    if (!this.layer) return;
    const minScale = Math.min(this.canvas.width / this.layer.width, this.canvas.height / this.layer.height);
    const scale = Math.min(this.scale * factor, MAX_ZOOM);
    if (scale <= minScale) return this.fitFrame();
    const ratio = scale / this.scale;
    this.scale = scale;
    this.#setOffset(x - (x - this.left) * ratio, y - (y - this.top) * ratio);
  }

  // The offset is clamped so that the frame always covers the center of the stage.
  panBy(dx, dy) {
    if (!this.layer) return;
    const clampOffset = (offset, stageSize, frameSize) =>
      clamp(offset, stageSize / 2 - frameSize * this.scale, stageSize / 2);
    this.#setOffset(
      clampOffset(this.left + dx, this.canvas.width, this.layer.width),
      clampOffset(this.top + dy, this.canvas.height, this.layer.height),
    );
  }

  getStagePoint(event) {
    const { left, top } = this.stage.getBoundingClientRect();
    return [event.clientX - left, event.clientY - top];
  }

  getFramePoint(event) {
    const [x, y] = this.getStagePoint(event);
    return [(x - this.left) / this.scale, (y - this.top) / this.scale];
  }

  // Schedules a redraw of a box of the frame, or of everything.
  invalidate(box = "all") {
    if (!box) return;
    if (!this.#dirtyBox) requestAnimationFrame(() => this.#draw());
    this.#dirtyBox = box === "all" || this.#dirtyBox === "all" ? "all" : mergeBoxes(this.#dirtyBox, box);
  }

  #resizeCanvas() {
    this.canvas.width = Math.max(this.stage.clientWidth, 1);
    this.canvas.height = Math.max(this.stage.clientHeight, 1);
    this.imageData = this.context.createImageData(this.canvas.width, this.canvas.height);
    if (this.#isFitted) this.fitFrame();
    this.invalidate();
  }

  #setOffset(left, top) {
    Object.assign(this, { left, top });
    this.#isFitted = false;
    this.image.style.transform = `translate(${left}px, ${top}px) scale(${this.scale})`;
    this.image.classList.toggle("magnified", this.scale > 5);
    this.invalidate();
  }

  #createPalette(opacity, voidColor) {
    const palette = new Int32Array(256);
    const alpha = Math.round(255 * opacity) << 24;
    for (const [value, color] of [...this.classColors, [VOID, voidColor]]) palette[value] = alpha | color;
    return palette;
  }

  // Returns a palette for each diagonal. A thin contrasting line keeps stripes visible on the class's own color.
  #createStripePalettes(opacity, voidColor) {
    const [strong, faint, line] = [opacity, opacity / 3, 0].map((alpha) => this.#createPalette(alpha, voidColor));
    for (const [value, color] of this.classColors) {
      const brightness = 0.3 * (color & 255) + 0.6 * ((color >> 8) & 255) + 0.1 * (color >> 16);
      line[value] = (Math.round(200 * opacity) << 24) | (brightness < 128 ? 0xffffff : 0);
    }
    return [line, ...Array(STRIPE_PERIOD / 2).fill(strong), ...Array(STRIPE_PERIOD / 2 - 1).fill(faint)];
  }

  #draw() {
    const { layer, canvas, scale } = this;
    const screen = new Int32Array(this.imageData.data.buffer);
    const isFullRedraw = this.#dirtyBox === "all";
    const box = isFullRedraw ? layer?.bounds : this.#dirtyBox;
    this.#dirtyBox = null;
    if (isFullRedraw) screen.fill(0);
    if (!layer) return this.context.putImageData(this.imageData, 0, 0);

    // The screen pixels whose centers are in the box, plus a margin for the borders beside it.
    const getScreenRange = (start, end, offset, frameSize, stageSize) => [
      Math.max(Math.floor(start * scale + offset) - 2, Math.ceil(offset - 0.5), 0),
      Math.min(Math.ceil(end * scale + offset) + 2, Math.ceil(frameSize * scale + offset - 0.5), stageSize),
    ];
    const [left, right] = getScreenRange(box[0], box[2], this.left, layer.width, canvas.width);
    const [top, bottom] = getScreenRange(box[1], box[3], this.top, layer.height, canvas.height);
    if (left < right && top < bottom) this.#rasterize(screen, left, top, right, bottom);
    if (isFullRedraw || this.#gapBoxes) this.context.putImageData(this.imageData, 0, 0);
    else this.context.putImageData(this.imageData, 0, 0, left, top, right - left, bottom - top);
    if (this.#gapBoxes) this.#drawGapRings();
  }

  #drawGapRings() {
    const { context, scale } = this;
    const radius = GAP_RING_PIXELS / 2;
    context.beginPath();
    for (const [left, top, right, bottom] of this.#gapBoxes) {
      if (Math.min(right - left, bottom - top) * scale > radius) continue;
      const [x, y] = [this.left + ((left + right) / 2) * scale, this.top + ((top + bottom) / 2) * scale];
      context.moveTo(x + radius, y);
      context.arc(x, y, radius, 0, 2 * Math.PI);
    }
    for (const [strokeStyle, lineWidth] of [["#fff", 4], ["#f0f", 2]]) {
      Object.assign(context, { strokeStyle, lineWidth }).stroke();
    }
  }

  #rasterize(screen, left, top, right, bottom) {
    const { labels, proposal, width, height } = this.layer;
    const regions = this.showsRegions ? this.layer.regions : null;
    const [hovered, screenWidth, showsGaps] = [this.#hoveredRegion, this.canvas.width, this.#gapBoxes !== null];
    const toFrame = (coordinate, offset, size) => clamp(Math.floor((coordinate + 0.5 - offset) / this.scale), 0, size - 1);
    const columns = Int32Array.from({ length: screenWidth + 1 }, (_, x) => toFrame(x, this.left, width));
    const proposalOpacity = this.showsProposals ? this.opacity : 0;
    const solid = [0, 0xffffff].map((voidColor) => this.#createPalette(this.opacity, voidColor));
    const striped = [0, 0xffffff].map((voidColor) => this.#createStripePalettes(proposalOpacity, voidColor));
    for (let y = top; y < bottom; y++) {
      const rowStart = toFrame(y, this.top, height) * width;
      const nextRowStart = toFrame(y + 1, this.top, height) * width;
      for (let x = left; x < right; x++) {
        const pixel = rowStart + columns[x];
        const label = labels[pixel];
        const checker = (x ^ y) & CHECKER_SIZE ? 1 : 0;
        let color;
        if (label !== UNLABELED) color = solid[checker][label];
        else if (showsGaps && (proposal[pixel] === UNLABELED || !proposalOpacity || (x - y) & 4)) color = GAP_COLOR;
        else color = striped[checker][(x + y) & (STRIPE_PERIOD - 1)][proposal[pixel]];
        if (regions !== null) {
          const region = regions[pixel];
          const rightRegion = regions[rowStart + columns[x + 1]];
          const lowerRegion = regions[nextRowStart + columns[x]];
          if (region !== rightRegion || region !== lowerRegion) {
            const isHovered = region === hovered || rightRegion === hovered || lowerRegion === hovered;
            color = isHovered ? HOVERED_BORDER_COLOR : BORDER_COLORS[(x + y) & 1];
          } else if (region === hovered && label === UNLABELED) {
            color = HOVERED_FILL_COLOR;
          }
        }
        screen[y * screenWidth + x] = color;
      }
    }
  }
}
