// The open frame and its undo history, synchronized with the server.

import { dataset, decodeRuns, fetchJson, fetchLabelMap, sleep } from "./api.js";
import { UNLABELED, changesAnyPixel, createTimestamp, invertEdit, observeTimestamp, remapRuns } from "./edits.js";
import { LabelLayer } from "./label_layer.js";

const POLL_MS = 400;
const MAX_UNDO_STEPS = 500;

// Dispatches "change" whenever its public fields may have changed.
export class FrameEditor extends EventTarget {
  layer = null; // Null while the frame loads.
  frameKey;
  frameIndex = 0;
  frameStates = dataset.frameStates; // A letter for each frame: "u"nlabeled, "s"tarted or "d"one.
  notice = "";
  error = "";
  deferredStrokeCount = 0; // Strokes that wait for their frame's superpixels.
  #historiesByFrame = new Map();
  #editCount = 0; // Detects a response that a local edit has made stale.
  #isSyncing = false;
  #needsSync = false;
  #regionCount = dataset.defaultRegionCount;
  #deferredStrokes = Promise.resolve();

  constructor(view, saveQueue) {
    super();
    Object.assign(this, { view, saveQueue });
    saveQueue.addEventListener("change", () => this.#notify());
    saveQueue.addEventListener("saved", (event) => this.#handleSaved(event));
    saveQueue.addEventListener("discarded", ({ frameKey }) => {
      this.#historiesByFrame.delete(frameKey);
      if (frameKey === this.frameKey) this.#reloadFrame();
    });
    dataset.addEventListener("change", () => {
      this.frameStates = dataset.frameStates;
      this.#reloadFrame();
    });
    setInterval(() => document.hidden || this.#synchronize(), POLL_MS);
  }

  get history() {
    return this.#getHistory(this.frameKey);
  }

  get canEdit() {
    return this.layer !== null && !this.layer.isPainting && !this.saveQueue.isBlocked;
  }

  // Changes whenever the labels or the proposals do.
  get contentVersion() {
    const { layer } = this;
    return layer && [layer.frameKey, this.#editCount, layer.revision, layer.proposalVersion].join();
  }

  openFrame(index) {
    if (index < 0 || index >= dataset.frames.length || (index === this.frameIndex && this.layer)) return;
    this.frameKey = dataset.frames[index].key;
    this.#reloadFrame();
  }

  setRegionCount(count) {
    this.#regionCount = count;
    this.#synchronize();
  }

  // Ends and saves the stroke in progress. Returns whether there was one that covered any pixel.
  commitStroke({ isConditional = false, layer = this.layer, time = createTimestamp() } = {}) {
    if (!layer?.isPainting) return false;
    const edit = { frame: layer.frameKey, classes: layer.classes, time, runs: layer.endStroke(), careful: isConditional };
    if (!edit.runs.length) return false;
    const history = this.#getHistory(layer.frameKey);
    history.undoStack = [...history.undoStack.slice(1 - MAX_UNDO_STEPS), edit];
    history.redoStack = [];
    this.#sendEdit(edit);
    return true;
  }

  // Paints the superpixels along `path` once they are loaded, even if another frame is open by then.
  deferRegionStroke({ layer, path, value }) {
    const time = createTimestamp();
    this.deferredStrokeCount++;
    this.#notify();
    this.#deferredStrokes = this.#deferredStrokes.then(async () => {
      while (!layer.regions || layer.isPainting) {
        await (layer.regions ? sleep(50) : this.#loadRegions(layer).catch(() => sleep(POLL_MS)));
      }
      layer.beginStroke();
      path.forEach((point, index) => layer.paintRegions(path[Math.max(index - 1, 0)], point, value));
      this.deferredStrokeCount--;
      this.commitStroke({ layer, time });
      // The frame may have been reloaded in the meantime, without this stroke.
      if (layer !== this.layer && layer.frameKey === this.layer?.frameKey) this.layer.revision = null;
      this.view.invalidate();
      this.#notify();
    });
  }

  // Replaces the labels by `transform(layer)`, as one undoable edit. Returns whether any pixel changed.
  replaceLabels(transform, { isConditional = false } = {}) {
    if (!this.canEdit) return false;
    const labels = transform(this.layer);
    this.layer.beginStroke();
    this.view.invalidate(this.layer.paintLabelMap(labels));
    return this.commitStroke({ isConditional });
  }

  // Accepts the proposals on screen, which may be older than the server's.
  acceptProposals() {
    if (!this.view.showsProposals) return;
    const merge = ({ labels, proposal }) => labels.map((label, pixel) => (label === UNLABELED ? proposal[pixel] : label));
    this.replaceLabels(merge, { isConditional: true });
  }

  // Restores the frame to its state before the first edit in this tool, as one undoable edit.
  async revertFrame() {
    const { layer } = this;
    if (layer.revertTarget === "none" && !confirm("This frame began with no mask. Remove all of its labels?")) return;
    const original = await fetchLabelMap(`frames/${layer.frameKey}/original`).catch((error) => alert(error.message));
    if (!original || layer !== this.layer) return;
    this.replaceLabels(() => decodeRuns(original.runs, new Uint8Array(layer.labels.length)));
  }

  undo() {
    this.#invertLastEdit(this.history.undoStack, this.history.redoStack);
  }

  redo() {
    this.#invertLastEdit(this.history.redoStack, this.history.undoStack);
  }

  #getHistory(frameKey) {
    if (!this.#historiesByFrame.has(frameKey)) this.#historiesByFrame.set(frameKey, { undoStack: [], redoStack: [] });
    return this.#historiesByFrame.get(frameKey);
  }

  #reloadFrame() {
    this.commitStroke();
    const index = dataset.frames.findIndex((frame) => frame.key === this.frameKey);
    this.frameIndex = index >= 0 ? index : Math.min(this.frameIndex, dataset.frames.length - 1);
    this.frameKey = dataset.frames[this.frameIndex].key;
    Object.assign(this, { layer: null, notice: "", error: "" });
    this.view.showLayer(null);
    this.#notify();
    this.#synchronize();
  }

  // Fetches whatever is missing or stale. Calls are serialized, so responses cannot arrive out of order.
  async #synchronize() {
    this.#needsSync = true;
    if (this.#isSyncing) return;
    this.#isSyncing = true;
    while (this.#needsSync) {
      this.#needsSync = false;
      const { frameKey } = this;
      const message = await this.#fetchUpdates(frameKey).then(() => "", (error) => error.message);
      if (frameKey === this.frameKey) this.error = message;
      this.#notify();
    }
    this.#isSyncing = false;
  }

  async #fetchUpdates(frameKey) {
    const path = `frames/${frameKey}`;
    if (!this.layer) await this.#loadLayer(frameKey);
    const { layer } = this;
    if (layer?.frameKey !== frameKey) return;
    if (layer.requestedRegionCount !== this.#regionCount) await this.#loadRegions(layer);
    const editCount = this.#editCount;
    const isCurrent = () =>
      layer === this.layer && editCount === this.#editCount && !this.saveQueue.getPendingEdits(frameKey).length;
    const status = await fetchJson(`${path}/status`);
    observeTimestamp(status.latestTimestamp);
    if (!isCurrent()) return;
    Object.assign(this, { notice: status.notice, frameStates: status.frameStates });
    layer.revertTarget = status.revertTarget;
    if (status.revision !== layer.revision) {
      const { runs, revision, latestTimestamp, width, height } = await fetchLabelMap(`${path}/labels`);
      if (!isCurrent() || layer.isPainting) return;
      if (width !== layer.width || height !== layer.height) return this.#reloadFrame();
      observeTimestamp(latestTimestamp);
      decodeRuns(runs, layer.labels);
      layer.revision = revision;
      this.view.invalidate();
    }
    if (status.proposalVersion !== layer.proposalVersion) {
      const { runs, proposalVersion } = await fetchLabelMap(`${path}/proposal`);
      decodeRuns(runs, layer.proposal);
      layer.proposalVersion = proposalVersion;
      this.view.invalidate();
    }
  }

  async #loadRegions(layer) {
    const count = this.#regionCount;
    layer.setRegions((await fetchLabelMap(`frames/${layer.frameKey}/regions`, { count })).runs, count);
    this.view.invalidate();
  }

  async #loadLayer(frameKey) {
    const { classes } = dataset;
    const pendingEdits = this.saveQueue.getPendingEdits(frameKey);
    this.view.image.src = `api/frames/${frameKey}/image`;
    const isDecoded = this.view.image.decode().then(() => true, () => false);
    const labelMap = await fetchLabelMap(`frames/${frameKey}/labels`);
    if (!(await isDecoded)) throw new Error("The image did not load.");
    if (frameKey !== this.frameKey || classes !== dataset.classes) return;
    observeTimestamp(labelMap.latestTimestamp);
    this.layer = new LabelLayer(frameKey, classes, labelMap);
    for (const edit of pendingEdits) this.#applyLocally(edit);
    if (pendingEdits.length) this.layer.revision = null;
    this.view.showLayer(this.layer);
    this.#notify();
  }

  // A stroke that changed no pixel is inverted together with the one before it.
  #invertLastEdit(sourceStack, targetStack) {
    for (let hasChanged = false; !hasChanged && this.canEdit && sourceStack.length; ) {
      const edit = invertEdit(sourceStack.pop());
      targetStack.push(edit);
      this.#applyLocally(edit);
      this.#sendEdit(edit);
      hasChanged = changesAnyPixel(edit);
    }
    this.view.invalidate();
  }

  #applyLocally(edit) {
    try {
      this.layer.applyRuns(remapRuns(edit), edit.careful);
    } catch {
      // The edit's class was removed, which the save queue reports.
    }
  }

  #sendEdit(edit) {
    this.#editCount++;
    this.saveQueue.addEdit(edit);
  }

  #handleSaved({ edit, isAdopted, result: { baseRevision, revision, frameStates } }) {
    const { layer } = this;
    if (edit.frame === layer?.frameKey) {
      // The local labels equal the server's only if both applied this edit to the same base. Null forces a fetch.
      const isInSync = !isAdopted && baseRevision !== null && baseRevision === layer.revision;
      layer.revision = isInSync ? revision : null;
    }
    this.frameStates = frameStates;
    this.#synchronize();
  }

  #notify() {
    this.dispatchEvent(new Event("change"));
  }
}
