// Draws a point of an image twice: magnified, and in the full frame.

import { clamp } from "./dom.js";

// The server crops thumbnails by the same rule, in previews.py.
const MIN_CROP_PIXELS = 48;
const CROP_FRACTION = 0.2;
const TARGET_BRIGHTNESS = 70;
const MAX_GAIN = 3;
const THUMBNAIL_PIXELS = 96;

function getCropSize(image) {
  return Math.max(MIN_CROP_PIXELS, CROP_FRACTION * Math.sqrt(image.width * image.height));
}

// Returns [left, top, width, height] of the square centered on `point`.
function getCropRectangle(image, point) {
  const size = getCropSize(image);
  return [point.x + 0.5 - size / 2, point.y + 0.5 - size / 2, size, size];
}

// The crosshair leaves its center uncovered.
function drawCrosshair(context, x, y, radius) {
  context.beginPath();
  context.arc(x, y, radius, 0, 2 * Math.PI);
  for (const [dx, dy] of [[1, 0], [0, 1], [-1, 0], [0, -1]]) {
    context.moveTo(x + dx * radius * 0.4, y + dy * radius * 0.4);
    context.lineTo(x + dx * radius * 1.8, y + dy * radius * 1.8);
  }
  for (const [strokeStyle, lineWidth] of [["#000", 4], ["#ffe600", 2]]) {
    Object.assign(context, { strokeStyle, lineWidth }).stroke();
  }
}

// Returns the factor that brightens a dark crop to TARGET_BRIGHTNESS.
function computeGain(image, crop) {
  const context = new OffscreenCanvas(8, 8).getContext("2d", { willReadFrequently: true });
  context.drawImage(image, ...crop, 0, 0, 8, 8);
  const { data } = context.getImageData(0, 0, 8, 8);
  let [brightnessSum, alphaSum] = [0, 0];
  for (let offset = 0; offset < data.length; offset += 4) {
    brightnessSum += Math.max(data[offset], data[offset + 1], data[offset + 2]) * data[offset + 3];
    alphaSum += data[offset + 3];
  }
  return clamp((TARGET_BRIGHTNESS * alphaSum) / (brightnessSum + 1), 1, MAX_GAIN);
}

// Resizes `canvas` to the largest size with this aspect ratio that fits its parent. Returns the context and the scale.
function fitCanvas(canvas, width, height) {
  const { clientWidth, clientHeight } = canvas.parentElement;
  const scale = Math.min(clientWidth / width, clientHeight / height);
  Object.assign(canvas, { width: Math.max(width * scale, 1), height: Math.max(height * scale, 1) });
  return [canvas.getContext("2d"), scale];
}

export function createThumbnail(image, point) {
  const canvas = Object.assign(document.createElement("canvas"), { width: THUMBNAIL_PIXELS, height: THUMBNAIL_PIXELS });
  canvas.getContext("2d").drawImage(image, ...getCropRectangle(image, point), 0, 0, canvas.width, canvas.height);
  return canvas;
}

export class Magnifier {
  #image = null;
  #point = null;

  constructor(zoomCanvas, frameCanvas) {
    Object.assign(this, { zoomCanvas, frameCanvas });
    new ResizeObserver(() => this.showPoint(this.#image, this.#point)).observe(frameCanvas.parentElement);
  }

  // `point` is { x, y }. Either argument may be null.
  showPoint(image, point) {
    [this.#image, this.#point] = [image, point];
    this.frameCanvas.hidden = !image;
    this.zoomCanvas.hidden = !image || !point;
    if (!image) return;
    const [frameContext, scale] = fitCanvas(this.frameCanvas, image.width, image.height);
    frameContext.drawImage(image, 0, 0, image.width * scale, image.height * scale);
    if (!point) return;
    drawCrosshair(frameContext, (point.x + 0.5) * scale, (point.y + 0.5) * scale, 12);

    const crop = getCropRectangle(image, point);
    const [zoomContext, zoomedSize] = fitCanvas(this.zoomCanvas, 1, 1);
    const gain = computeGain(image, crop);
    this.zoomCanvas.style.filter = gain > 1 ? `brightness(${gain})` : "";
    zoomContext.drawImage(image, ...crop, 0, 0, zoomedSize, zoomedSize);
    drawCrosshair(zoomContext, zoomedSize / 2, zoomedSize / 2, 20);
  }

  // Returns the image pixel under a pointer event on either canvas.
  getImagePoint({ target, offsetX, offsetY }) {
    const image = this.#image;
    const [left, top, width, height] =
      target === this.zoomCanvas ? getCropRectangle(image, this.#point) : [0, 0, image.width, image.height];
    return {
      x: clamp(Math.floor(left + (offsetX / target.width) * width), 0, image.width - 1),
      y: clamp(Math.floor(top + (offsetY / target.height) * height), 0, image.height - 1),
    };
  }
}
