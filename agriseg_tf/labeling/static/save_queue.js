// Sends edits to the server, in order for each frame, and retries until they are saved. Pending edits are also stored
// in IndexedDB, so if their tab closes, any other tab on this dataset sends them.

import { dataset, fetchJson, getFrameName, sleep } from "./api.js";
import { observeTimestamp, remapRuns } from "./edits.js";

const RETRY_MS = 1000;
const STORAGE_POLL_MS = 500;
// Retrying cannot succeed after these statuses until the user fixes the frame.
const PERMANENT_ERROR_STATUSES = [400, 404, 422];

// The IndexedDB store of pending edits, keyed by `time`. Where storage is unavailable, it is empty and writes fail.
class EditStorage {
  static async open() {
    const storage = new EditStorage();
    try {
      const request = indexedDB.open(`unsaved-${dataset.key}`, 1);
      request.onupgradeneeded = () => request.result.createObjectStore("edits", { keyPath: "time" });
      storage.database = await new Promise((resolve, reject) => {
        Object.assign(request, { onsuccess: () => resolve(request.result), onerror: reject });
      });
    } catch {
      storage.database = null;
    }
    return storage;
  }

  // Runs one request in a transaction. Resolves to the request once it is committed, or to null if it failed.
  async execute(mode, createRequest) {
    try {
      const transaction = this.database.transaction("edits", mode);
      const request = createRequest(transaction.objectStore("edits"));
      transaction.commit();
      return await new Promise((resolve) => {
        Object.assign(transaction, { oncomplete: () => resolve(request), onabort: () => resolve(null) });
      });
    } catch {
      return null;
    }
  }
}

// Dispatches "change"; "saved" with `edit`, the server's `result` and `isAdopted`; and "discarded" with `frameKey`.
export class SaveQueue extends EventTarget {
  pending = [];
  #storage;
  #errorsByFrame = new Map();
  #sendingFrames = new Set();
  #unstoredEdits = new Set();
  #adoptedEdits = new Set(); // Made by another tab, or before a reload.
  #knownTimestamps = new Set();

  static async open() {
    const queue = new SaveQueue();
    queue.#storage = await EditStorage.open();
    await queue.#adoptStoredEdits();
    setInterval(() => queue.#adoptStoredEdits(), STORAGE_POLL_MS);
    addEventListener("beforeunload", (event) => {
      if (queue.pending.some((edit) => !queue.#adoptedEdits.has(edit))) event.preventDefault();
    });
    return queue;
  }

  // True while an edit is neither saved nor stored. Callers must then stop editing, so a reload loses at most one.
  get isBlocked() {
    return this.#unstoredEdits.size > 0;
  }

  get hasErrors() {
    return this.#errorsByFrame.size > 0;
  }

  get errorMessage() {
    if (!this.hasErrors) return "";
    const rejected = this.#findRejectedEdit();
    const { message } = rejected ? this.#errorsByFrame.get(rejected.frame) : [...this.#errorsByFrame.values()][0];
    if (this.isBlocked) {
      const warning = "Not saved, and browser storage failed, so editing is paused. Do not close or reload this tab.";
      return `${warning} ${message}`;
    }
    const location = rejected ? ` on ${rejected.name}` : "";
    return `Not saved yet${location}. This browser keeps your edits and retries. ${message}`;
  }

  get canDiscard() {
    return this.#findRejectedEdit() !== undefined;
  }

  getPendingEdits(frameKey) {
    return this.pending.filter((edit) => edit.frame === frameKey);
  }

  addEdit(edit) {
    const record = { ...edit, name: getFrameName(edit.frame) };
    this.#enqueue(record);
    this.#storage.execute("readwrite", (store) => store.put(record)).then((request) => {
      if (!request && this.pending.includes(record)) this.#unstoredEdits.add(record);
      this.#notify();
    });
  }

  // Drops the pending edits of the frame that `errorMessage` names.
  discardRejectedEdits() {
    const { frame } = this.#findRejectedEdit();
    for (const edit of this.getPendingEdits(frame)) this.#remove(edit);
    this.dispatchEvent(Object.assign(new Event("discarded"), { frameKey: frame }));
    this.#notify();
  }

  // The tab that made an edit may still be open and send it too. That is safe, because saving is idempotent.
  async #adoptStoredEdits() {
    const adoptedBeforeRead = [...this.#adoptedEdits];
    const timestamps = (await this.#storage.execute("readonly", (store) => store.getAllKeys()))?.result;
    if (!timestamps) return;
    // Another tab has saved or discarded these.
    for (const edit of adoptedBeforeRead.filter(({ time }) => !timestamps.includes(time))) {
      this.#remove(edit);
      this.#notify();
    }
    for (const timestamp of timestamps.filter((time) => !this.#knownTimestamps.has(time))) {
      const edit = (await this.#storage.execute("readonly", (store) => store.get(timestamp)))?.result;
      if (!edit || this.#knownTimestamps.has(timestamp)) continue;
      observeTimestamp(timestamp);
      this.#adoptedEdits.add(edit);
      this.#enqueue(edit);
    }
  }

  #enqueue(edit) {
    this.#knownTimestamps.add(edit.time);
    this.pending.push(edit);
    this.#sendPendingEdits(edit.frame);
    this.#notify();
  }

  #findRejectedEdit() {
    return this.pending.find((edit) => PERMANENT_ERROR_STATUSES.includes(this.#errorsByFrame.get(edit.frame)?.status));
  }

  async #sendPendingEdits(frameKey) {
    if (this.#sendingFrames.has(frameKey)) return;
    this.#sendingFrames.add(frameKey);
    for (let edit; (edit = this.getPendingEdits(frameKey)[0]); ) {
      const isAdopted = this.#adoptedEdits.has(edit);
      try {
        const path = `frames/${frameKey}/${edit.careful ? "replace" : "paint"}`;
        const result = await fetchJson(path, { time: edit.time, undoes: edit.undoes ?? 0 }, remapRuns(edit));
        this.#remove(edit);
        this.dispatchEvent(Object.assign(new Event("saved"), { edit, result, isAdopted }));
        this.#notify();
      } catch (error) {
        if (!error.message) continue; // `dataset` was stale and has been reloaded.
        if (this.pending.includes(edit)) this.#errorsByFrame.set(frameKey, error);
        this.#notify();
        await sleep(RETRY_MS);
      }
    }
    this.#sendingFrames.delete(frameKey);
  }

  #remove(edit) {
    this.pending = this.pending.filter((other) => other !== edit);
    this.#errorsByFrame.delete(edit.frame);
    this.#unstoredEdits.delete(edit);
    this.#adoptedEdits.delete(edit);
    this.#storage.execute("readwrite", (store) => store.delete(edit.time));
  }

  #notify() {
    this.dispatchEvent(new Event("change"));
  }
}
