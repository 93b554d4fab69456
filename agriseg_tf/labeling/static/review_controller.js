// The state of the review page: the saved answers, the selection, and the changes made to them.
//
// An answer is { frame, x, y, pixel, value, predicted }. `predicted` is the classifier's label, or null before ranking.

import { dataset, fetchJson, sleep } from "./api.js";
import { createPixelEdit, invertEdit } from "./edits.js";

const POLL_MS = 700;

// Dispatches "load" when `answers` is replaced, and "change" whenever any public field may have changed.
export class ReviewController extends EventTarget {
  answers = []; // Most disputed first. A change does not reorder them.
  isRanked = false;
  progressText = "Reading the masks…";
  error = "";
  notice = "";
  selected = null;
  // A change is { answer, edit, value }: inverting `edit` restores `value` to `answer`.
  undoStack = [];
  redoStack = [];
  #saveQueue;
  #isStale = true;

  constructor(saveQueue) {
    super();
    this.#saveQueue = saveQueue;
    saveQueue.addEventListener("change", () => this.#notify());
    saveQueue.addEventListener("saved", ({ result, isAdopted }) => {
      if (!result.isApplied) this.notice = "An answer was changed elsewhere, so the list was reloaded.";
      if (!result.isApplied || isAdopted) this.reloadAnswers();
    });
    saveQueue.addEventListener("discarded", () => this.reloadAnswers());
    dataset.addEventListener("change", () => this.reloadAnswers());
    this.#pollAnswers();
  }

  reloadAnswers() {
    this.#isStale = true;
    this.progressText = "Sorting the answers…";
    this.#notify();
  }

  selectAnswer(answer) {
    this.selected = answer;
    this.#notify();
  }

  // Gives the selected answer a class index or VOID, or removes it with UNLABELED.
  changeSelected(value) {
    const answer = this.selected;
    if (!answer || answer.value === value || this.#saveQueue.isBlocked) return;
    const edit = createPixelEdit(answer.frame, answer.pixel, answer.value, value);
    this.redoStack = [];
    this.#applyChange(answer, edit, value, this.undoStack);
  }

  undo() {
    this.#invertLastChange(this.undoStack, this.redoStack);
  }

  redo() {
    this.#invertLastChange(this.redoStack, this.undoStack);
  }

  #invertLastChange(sourceStack, targetStack) {
    if (!sourceStack.length || this.#saveQueue.isBlocked) return;
    const { answer, edit, value } = sourceStack.pop();
    this.#applyChange(answer, invertEdit(edit), value, targetStack);
  }

  #applyChange(answer, edit, value, stack) {
    stack.push({ answer, edit, value: answer.value });
    answer.value = value;
    this.notice = "";
    this.#saveQueue.addEdit(edit);
    this.selectAnswer(answer);
  }

  // An unranked list is shown early, and replaced by the ranked one unless the user has begun to change it.
  async #pollAnswers() {
    for (;;) {
      const hasChanges = () => this.undoStack.length + this.redoStack.length > 0;
      try {
        if (!this.#saveQueue.pending.length && (this.#isStale || (!this.isRanked && !hasChanges()))) {
          const response = await fetchJson("answers");
          const isNew = this.#isStale || (response.isRanked && !hasChanges());
          if (response.answers && isNew && !this.#saveQueue.pending.length) this.#replaceAnswers(response);
          this.progressText = response.progressText;
        } else {
          await fetchJson("version"); // Detects a changed class list or a stopped server.
        }
        this.error = "";
      } catch (error) {
        this.error = error.message;
      }
      this.#notify();
      await sleep(POLL_MS);
    }
  }

  #replaceAnswers({ answers, isRanked }) {
    const { frame, pixel } = this.selected ?? {};
    const selected = answers.find((answer) => answer.frame === frame && answer.pixel === pixel) ?? null;
    Object.assign(this, { answers, isRanked, selected, undoStack: [], redoStack: [] });
    this.#isStale = false;
    this.dispatchEvent(new Event("load"));
  }

  #notify() {
    this.dispatchEvent(new Event("change"));
  }
}
