// The Repair menu, and the banner that offers the repair in a link from an evaluation report.
//
// A link's fragment is `#FRAME?dataset=DIRECTORY&repair=...&mask=CRC32`. The query and its repair are optional.

import { dataset, fetchJson } from "./api.js";
import { getElement, setTexts } from "./dom.js";
import { createTimestamp } from "./edits.js";
import { createRepair } from "./repairs.js";

// Returns { frameName, parameters }.
export function parseFrameLink(fragment) {
  const [encodedName, ...query] = fragment.slice(1).split("?");
  // Unlike decodeURIComponent, URLSearchParams accepts malformed escapes.
  const frameName = new URLSearchParams(`name=${encodedName.replace(/[+&]/g, encodeURIComponent)}`).get("name");
  return { frameName, parameters: Object.fromEntries(new URLSearchParams(query.join("?"))) };
}

export function formatFrameLink(frameName) {
  return `#${frameName.toWellFormed().split("/").map(encodeURIComponent).join("/")}`;
}

export class RepairControls {
  #editor;
  #offer = null; // { id, frameKey, parameters, isMaskUnchanged }, for a link to this dataset.

  constructor(editor) {
    this.#editor = editor;
    getElement("banner-close").addEventListener("click", () => this.closeBanner());
    editor.addEventListener("change", () => this.#renderOffer());
    this.#bindMenu();
  }

  closeBanner() {
    this.#offer = null;
    getElement("banner").hidden = true;
  }

  // `openAnyway` is null if this dataset has no frame of the linked name.
  warnAboutDataset({ frameName, parameters }, openAnyway) {
    const text =
      `The link to ${frameName} is for another dataset, ${parameters.dataset}. ` +
      `This page is labelling ${dataset.directory}. Run agriseg label on the report's dataset.`;
    this.#showBanner(text, "Open it here anyway", openAnyway);
  }

  async offerRepair(frameKey, parameters) {
    const offer = (this.#offer = { id: createTimestamp(), frameKey, parameters, isMaskUnchanged: null });
    try {
      const { checksum } = await fetchJson(`frames/${frameKey}/checksum`, { version: "" });
      offer.isMaskUnchanged = parameters.mask === undefined || parameters.mask === String(checksum);
      this.#renderOffer();
    } catch (error) {
      this.#showBanner(error.message);
    }
  }

  #renderOffer() {
    const [offer, editor] = [this.#offer, this.#editor];
    if (!offer || offer.isMaskUnchanged === null || !editor.layer) return;
    if (editor.frameKey !== offer.frameKey) return this.closeBanner();
    if (!offer.isMaskUnchanged) {
      return this.#showBanner("This mask has changed since the report was written, so its repair no longer applies.");
    }
    let repair;
    try {
      repair = createRepair(offer.parameters, editor.layer);
    } catch (error) {
      return this.#showBanner(`The report's repair cannot be applied. ${error.message}`);
    }
    // The repair's edit carries `offerId` through every undo and redo.
    const isRepairEdit = (edit) => edit.offerId === offer.id;
    const { undoStack } = editor.history;
    if (undoStack.some(isRepairEdit)) {
      const undo = isRepairEdit(undoStack.at(-1)) ? () => editor.undo() : null;
      return this.#showBanner(`Repaired: ${repair.description}.`, "Undo the repair", undo);
    }
    this.#showBanner(`The report suggests a repair of this mask: ${repair.description}.`, "Apply the repair", () => {
      if (editor.replaceLabels(repair.transform)) editor.history.undoStack.at(-1).offerId = offer.id;
      this.#renderOffer();
    });
  }

  #showBanner(text, actionLabel = "", action = null) {
    setTexts({ "banner-text": text, "banner-action": actionLabel });
    // The second click of a double click is ignored, or it would undo the first.
    Object.assign(getElement("banner-action"), { hidden: !action, onclick: (event) => event.detail > 1 || action() });
    getElement("banner").hidden = false;
  }

  #bindMenu() {
    const menu = getElement("repair-menu");
    menu.addEventListener("beforetoggle", () => {
      setTexts({ "repair-error": "" });
      ["first", "second"].forEach((name, index) => {
        menu.elements[name].replaceChildren(...dataset.classes.map((entry) => new Option(entry.name, entry.name)));
        menu.elements[name].selectedIndex = Math.min(index, dataset.classes.length - 1);
      });
    });
    menu.addEventListener("click", ({ target }) => {
      if (!target.matches("button") || !this.#editor.layer) return;
      const parameters = { ...Object.fromEntries(new FormData(menu)), repair: target.value };
      try {
        this.#editor.replaceLabels(createRepair(parameters, this.#editor.layer).transform);
        menu.hidePopover();
      } catch (error) {
        setTexts({ "repair-error": error.message });
      }
    });
  }
}
