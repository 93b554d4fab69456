// The state of the question page: first examples of each class, then queries chosen by the server.
//
// A sample is { frameKey, image, point }. An answer is a conditional one-pixel edit, so it never overwrites a label.

import { dataset, fetchImage, fetchJson, sleep } from "./api.js";
import { UNLABELED, createPixelEdit, invertEdit } from "./edits.js";
import { createThumbnail } from "./magnifier.js";

export const EXAMPLES_PER_CLASS = 3;
export const SKIP = -1;

const POLL_MS = 400;
const PREFETCHED_QUERIES = 3;
const MAX_UNDO_STEPS = 500;
// A key pressed this soon after a query appeared was a bounce or a double press: nobody reacts that fast.
const MIN_REACTION_MS = 150;
const ALREADY_LABELED_NOTICE = "That pixel already has a label, which is kept. Change it under Review or Paint.";

const isSameLocation = (a, b) => a.frameKey === b.frameKey && a.point?.x === b.point?.x && a.point?.y === b.point?.y;

// Dispatches "change" whenever its public fields may have changed.
export class QueryController extends EventTarget {
  status = null; // The server's learner status.
  error = "";
  imageError = "";
  notice = "";
  mode = "loading"; // Then "examples" or "questions".
  sample = null;
  targetClass = null; // The name of the class to click on in "examples" mode.
  isGuided = true; // Whether "examples" mode advances to the next class, and then to "questions", automatically.
  // An action is { frameKey, point, state } with the `edit` and `thumbnail` of an answer or example, if it has any.
  undoStack = [];
  redoStack = [];
  #saveQueue;
  #prefetchedSamples = [];
  #isPrefetching = false;
  #queryShownAt = 0;
  #unfinishedFrames = [];
  #frameIndex = 0;
  #pendingLoad = null; // Identifies the current image request, so that a superseded response is dropped.
  #exampleCounts = new Map(); // By class name.
  #absentClassesKey = `absent-${dataset.key}`;
  #absentClasses = new Set(JSON.parse(localStorage.getItem(this.#absentClassesKey)));

  constructor(saveQueue) {
    super();
    this.#saveQueue = saveQueue;
    saveQueue.addEventListener("change", () => this.#notify());
    saveQueue.addEventListener("saved", (event) => this.#handleSaved(event));
    this.#pollStatus();
  }

  get exampleCount() {
    return this.#exampleCounts.get(this.targetClass) ?? 0;
  }

  get targetClassIndex() {
    return dataset.classes.findIndex(({ name }) => name === this.targetClass);
  }

  get lastAnswer() {
    return this.undoStack.findLast((action) => action.edit);
  }

  get acceptsAnswer() {
    return this.sample !== null && performance.now() - this.#queryShownAt >= MIN_REACTION_MS;
  }

  // `value` is a class index, VOID or SKIP. It answers the query, or in "examples" mode selects the target class.
  selectChoice(value) {
    if (this.mode === "questions") {
      if (this.acceptsAnswer) this.#recordAction(value);
    } else if (this.mode === "examples") {
      if (value === SKIP) return this.#recordAction(SKIP);
      this.targetClass = dataset.classes[value]?.name ?? this.targetClass;
      this.#notify();
    }
  }

  // In "examples" mode, labels `point` with the target class. In "questions" mode, moves the query there.
  selectPoint(point) {
    if (!this.sample) return;
    this.sample = { ...this.sample, point };
    if (this.mode === "examples" && this.targetClassIndex >= 0) {
      const isLabeled = this.undoStack.some((action) => action.edit && isSameLocation(action, this.sample));
      if (isLabeled) this.notice = ALREADY_LABELED_NOTICE;
      else this.#recordAction(this.targetClassIndex);
    }
    this.#notify();
  }

  undo() {
    if (!this.undoStack.length || this.#saveQueue.isBlocked) return;
    const action = this.undoStack.pop();
    this.redoStack.push(this.#withInvertedEdit(action));
    if (action.edit) this.#saveQueue.addEdit(this.redoStack.at(-1).edit);
    this.#countExample(action, -1);
    this.#requeueQuery();
    Object.assign(this, action.state);
    this.#showFrame(action.frameKey, action.point);
  }

  redo() {
    if (!this.redoStack.length || this.#saveQueue.isBlocked) return;
    const action = this.#withInvertedEdit(this.redoStack.pop());
    this.#requeueQuery();
    this.#prefetchedSamples = this.#prefetchedSamples.filter((sample) => !isSameLocation(sample, action));
    Object.assign(this, action.state);
    this.#applyAction(action);
  }

  showExamples(frameKey = undefined) {
    this.#requeueQuery();
    this.isGuided &&= this.mode === "examples";
    this.targetClass ??= dataset.classes[0].name;
    this.mode = "examples";
    this.#showFrame(frameKey ?? this.sample?.frameKey ?? this.#unfinishedFrames[this.#frameIndex], null);
  }

  showQuestions() {
    if (this.mode === "questions") return;
    this.mode = "questions";
    this.#showNextQuery();
  }

  stepFrame(offset) {
    const frameCount = this.#unfinishedFrames.length;
    if (this.mode !== "examples" || !frameCount) return;
    this.#frameIndex = (this.#frameIndex + offset + frameCount) % frameCount;
    this.#showFrame(this.#unfinishedFrames[this.#frameIndex], null);
  }

  #recordAction(value) {
    if (this.#saveQueue.isBlocked) return;
    const { mode, targetClass, isGuided } = this;
    const { frameKey = this.#unfinishedFrames[this.#frameIndex], image, point } = this.sample ?? {};
    const action = { frameKey, point, state: { mode, targetClass, isGuided } };
    if (value !== SKIP) {
      action.edit = createPixelEdit(frameKey, point.y * image.width + point.x, UNLABELED, value);
      action.thumbnail = createThumbnail(image, point);
    }
    this.redoStack = [];
    this.#applyAction(action);
  }

  #applyAction(action) {
    this.notice = "";
    this.undoStack = [...this.undoStack.slice(1 - MAX_UNDO_STEPS), action];
    if (action.edit) this.#saveQueue.addEdit(action.edit);
    this.#countExample(action, 1);
    if (this.mode === "questions") this.#showNextQuery();
    else if (!action.edit || (this.isGuided && this.exampleCount >= EXAMPLES_PER_CLASS)) this.#advanceToNextClass();
    else this.#notify();
  }

  #withInvertedEdit(action) {
    return { ...action, edit: action.edit && invertEdit(action.edit) };
  }

  // Applies (`sign` 1) or reverts (`sign` -1) the effect of an action in "examples" mode on the progress of its class.
  #countExample({ edit, state: { mode, targetClass } }, sign) {
    if (mode !== "examples") return;
    if (edit) {
      this.#exampleCounts.set(targetClass, (this.#exampleCounts.get(targetClass) ?? 0) + sign);
    } else {
      this.#absentClasses[sign > 0 ? "add" : "delete"](targetClass);
      localStorage.setItem(this.#absentClassesKey, JSON.stringify([...this.#absentClasses]));
    }
  }

  // An action on a pixel that was already labeled saved nothing, so it is removed from the history and the counts.
  #handleSaved({ edit, result }) {
    const action = this.undoStack.find((other) => other.edit?.time === edit.time);
    if (!action || result.isApplied) return;
    this.notice = ALREADY_LABELED_NOTICE;
    const isLatest = action === this.undoStack.at(-1);
    this.undoStack = this.undoStack.filter((other) => other !== action);
    this.#countExample(action, -1);
    if (!isLatest || action.state.mode !== "examples" || !action.state.isGuided) return;
    this.#requeueQuery();
    Object.assign(this, action.state);
    this.#showFrame(action.frameKey, null);
  }

  // Selects the first class that needs examples, or else switches to "questions". The starting model's classes need none.
  #advanceToNextClass() {
    const needsExamples = ({ name }, index) =>
      !this.#absentClasses.has(name) &&
      !this.status.priorClasses.includes(index) &&
      (this.#exampleCounts.get(name) ?? 0) < EXAMPLES_PER_CLASS;
    const nextClass = dataset.classes.find(needsExamples);
    if (!nextClass || !this.#unfinishedFrames.length) return this.showQuestions();
    Object.assign(this, { mode: "examples", targetClass: nextClass.name });
    if (this.sample) this.#notify();
    else this.stepFrame(0);
  }

  #requeueQuery() {
    if (this.mode === "questions" && this.sample) this.#prefetchedSamples.unshift(this.sample);
  }

  #showNextQuery() {
    this.#pendingLoad = null;
    this.#setSample(this.#prefetchedSamples.shift() ?? null);
    this.#prefetchQueries();
  }

  #setSample(sample) {
    this.sample = sample;
    this.#queryShownAt = performance.now();
    this.#notify();
  }

  async #showFrame(frameKey, point) {
    const loadedImage = this.sample?.frameKey === frameKey && this.sample?.image;
    const load = (this.#pendingLoad = loadedImage || !frameKey ? null : Symbol());
    this.#setSample(loadedImage ? { frameKey, image: loadedImage, point } : null);
    if (!load) return;
    const image = await fetchImage(frameKey).catch((error) => error);
    if (load !== this.#pendingLoad) return;
    this.#pendingLoad = null;
    this.imageError = image.message ?? "";
    this.#setSample(image instanceof Error ? null : { frameKey, image, point });
    if (!this.sample && this.mode === "questions") this.#showNextQuery();
  }

  async #prefetchQueries() {
    if (this.#isPrefetching) return;
    this.#isPrefetching = true;
    try {
      while (this.mode === "questions" && this.#prefetchedSamples.length < PREFETCHED_QUERIES) {
        const { query } = await fetchJson("query", {}, "");
        if (!query) break;
        const { frame: frameKey, x, y } = query;
        const image = await fetchImage(frameKey);
        this.#prefetchedSamples.push({ frameKey, image, point: { x, y } });
        if (this.mode === "questions" && !this.sample && !this.#pendingLoad) this.#showNextQuery();
      }
    } catch {
      // The next status poll reports the error and retries.
    }
    this.#isPrefetching = false;
  }

  async #pollStatus() {
    for (;;) {
      try {
        if (this.status === null || !document.hidden) this.status = await fetchJson("learner");
        if (this.mode === "loading" && this.status.exampleCounts) await this.#startLabeling();
        this.error = "";
        this.#prefetchQueries();
      } catch (error) {
        this.error = error.message;
      }
      this.#notify();
      await sleep(POLL_MS);
    }
  }

  async #startLabeling() {
    this.#unfinishedFrames = (await fetchJson("unfinished-frames")).frames;
    this.#exampleCounts = new Map(dataset.classes.map(({ name }, index) => [name, this.status.exampleCounts[index]]));
    this.#advanceToNextClass();
  }

  #notify() {
    this.dispatchEvent(new Event("change"));
  }
}
