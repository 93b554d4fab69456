// Errors, notices and the save status. An error stays until it is resolved. A dismissed notice does not reappear.

import { connection } from "./api.js";
import { createElement, getElement, setTexts } from "./dom.js";

const SLOW_SERVER_MESSAGE = "The server is not responding: it is busy or suspended. This page continues when it does.";

export class MessageBar {
  #saveQueue;
  #dismissedNotices = new Set();
  #renderedNotices = "";
  #state = {};

  constructor(saveQueue) {
    this.#saveQueue = saveQueue;
    getElement("discard").addEventListener("click", () => saveQueue.discardRejectedEdits());
    connection.addEventListener("change", () => this.render(this.#state));
  }

  // `deferredEditCount` counts the edits that are not in the save queue yet.
  render({ error = "", notices = [], deferredEditCount = 0 }) {
    this.#state = { error, notices, deferredEditCount };
    const saveQueue = this.#saveQueue;
    const hasUnsavedEdits = saveQueue.pending.length + deferredEditCount > 0;
    const errorText = saveQueue.errorMessage || error || (connection.slowRequestCount ? SLOW_SERVER_MESSAGE : "");
    const pendingText = saveQueue.hasErrors || connection.slowRequestCount ? "Not saved" : "Saving…";
    setTexts({ "error-text": errorText, "save-status": hasUnsavedEdits ? pendingText : "Saved" });
    getElement("error").hidden = !errorText;
    getElement("discard").hidden = !saveQueue.canDiscard;
    getElement("save-status").classList.toggle("unsaved", hasUnsavedEdits);

    const visibleNotices = notices.filter((notice) => notice && !this.#dismissedNotices.has(notice));
    if (this.#renderedNotices === visibleNotices.join()) return;
    this.#renderedNotices = visibleNotices.join();
    getElement("notices").replaceChildren(...visibleNotices.map((notice) => this.#createNotice(notice)));
  }

  // A notice takes one line below the image. Its full text is in its tooltip.
  #createNotice(text) {
    const dismiss = () => {
      this.#dismissedNotices.add(text);
      this.render(this.#state);
    };
    return createElement(
      "p",
      {},
      createElement("span", { title: text }, text),
      createElement("button", { ariaLabel: "Close", onclick: dismiss }, "×"),
    );
  }
}
