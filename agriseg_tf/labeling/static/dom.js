// DOM and text formatting helpers.

export const getElement = (id) => document.getElementById(id);

export function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

// `choice` has a CSS `color`, or the CSS class of a `pattern`. With neither, the swatch only takes up space.
export function createSwatch({ color, pattern = color ? "" : "blank" }) {
  const swatch = createElement("span", { className: `swatch ${pattern}` });
  if (color) swatch.style.background = color;
  return swatch;
}

// `texts` maps element ids to text. Unchanged elements are not written, which preserves a text selection.
export function setTexts(texts) {
  for (const [id, text] of Object.entries(texts)) {
    if (getElement(id).textContent !== text) getElement(id).textContent = text;
  }
}

// `states` maps element ids to whether the control is enabled.
export function setEnabled(states) {
  for (const [id, isEnabled] of Object.entries(states)) getElement(id).disabled = !isEnabled;
}

// `handlers` maps element ids to functions.
export function bindClicks(handlers) {
  for (const [id, handler] of Object.entries(handlers)) getElement(id).addEventListener("click", () => handler());
}

export function formatCount(count, noun, plural = `${noun}s`) {
  return `${count.toLocaleString("en")} ${count === 1 ? noun : plural}`;
}

export const clamp = (value, min, max) => Math.min(Math.max(value, min), max);
