// Label edits. `LabelEdit` in edits.py defines how they apply.
//
// An edit is { frame, classes, time, runs, careful, undoes }. These keys are stored in IndexedDB, so do not rename
// them. `runs` holds (start, length, old, new) with indices into the edit's `classes`, so the edit remains valid after
// the dataset's class list changes. `careful` makes it conditional: it changes only pixels that still hold `old`.

import { dataset } from "./api.js";

export const UNLABELED = 254;
export const VOID = 255;
const REMOVED_CLASS = 256; // Equal to no pixel value.
const HTTP_UNPROCESSABLE = 422;

let latestTimestamp = 0;

// Makes later timestamps greater than `timestamp`, even if the local clock is behind.
export function observeTimestamp(timestamp) {
  latestTimestamp = Math.max(latestTimestamp, timestamp);
}

// Returns microseconds since the epoch. The low digits are random, to avoid collisions between tabs.
export function createTimestamp() {
  observeTimestamp(Math.max(Date.now() * 1000, latestTimestamp + 1) + Math.floor(Math.random() * 500));
  return latestTimestamp;
}

// Returns a conditional edit of the pixel at flat index `pixel`.
export function createPixelEdit(frameKey, pixel, oldValue, newValue) {
  const runs = Uint32Array.of(pixel, 1, oldValue, newValue);
  return { frame: frameKey, classes: dataset.classes, time: createTimestamp(), runs, careful: true };
}

// Returns the edit that undoes `edit`. The inverse of an undo is a new edit, which undoes nothing.
export function invertEdit(edit) {
  const runs = edit.runs.slice();
  for (let run = 0; run < runs.length; run += 4) [runs[run + 2], runs[run + 3]] = [runs[run + 3], runs[run + 2]];
  return { ...edit, runs, time: createTimestamp(), careful: true, undoes: edit.undoes ? 0 : edit.time };
}

export function changesAnyPixel({ runs }) {
  for (let run = 0; run < runs.length; run += 4) if (runs[run + 2] !== runs[run + 3]) return true;
  return false;
}

// Returns the current index of a class of `previousClasses`, or -1 if it was removed. The lookup is by name, and then
// by id for a class that was renamed or merged.
export function findCurrentClass({ id, name }, previousClasses) {
  const indexByName = dataset.classes.findIndex((other) => other.name === name);
  const indexById = dataset.classes.findIndex((other) => other.ids.includes(id));
  if (indexByName >= 0 || indexById < 0) return indexByName;
  const successor = dataset.classes[indexById];
  const isMerged = successor.ids.length > 1;
  const isRenamed = !previousClasses.some((previous) => previous.name === successor.name);
  return isMerged || isRenamed ? indexById : -1;
}

// Returns the edit's runs with indices into the current class list. Throws if the edit paints a removed class.
export function remapRuns({ runs, classes }) {
  if (classes === dataset.classes) return runs;
  const currentIndices = classes.map((entry) => findCurrentClass(entry, classes));
  return runs.map((value, offset) => {
    if (offset % 4 < 2 || value >= UNLABELED) return value;
    if (currentIndices[value] >= 0) return currentIndices[value];
    if (offset % 4 === 2) return REMOVED_CLASS;
    const message = `The class '${classes[value].name}' was removed. Add it again.`;
    throw Object.assign(new Error(message), { status: HTTP_UNPROCESSABLE });
  });
}
