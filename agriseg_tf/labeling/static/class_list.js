// The sidebar: a button for each class, a filter, and a field that adds a class.

import { dataset, fetchJson, loadDataset } from "./api.js";
import { createElement, createSwatch, getElement } from "./dom.js";
import { VOID } from "./edits.js";

const CLASS_KEYS = ["", "⇧"].flatMap((shift) => [..."1234567890qwertyuiop"].map((key) => shift + key));
const MIN_FILTERED_CLASSES = 12;
const MAX_SINGLE_COLUMN_CLASSES = 20;

export const VOID_CHOICE = { name: "void (ignored)", pattern: "void", value: VOID, key: "v" };

// A choice is { name, value, key } with a `color` or a `pattern`. A class's `value` is its index.
export class ClassList {
  #choices = [];
  #specialChoices;
  #onSelect;

  // `specialChoices` are pinned above the classes. `onSelect` and `onAdd` receive a value.
  constructor({ specialChoices, onSelect, onAdd = () => {} }) {
    this.#specialChoices = specialChoices;
    this.#onSelect = onSelect;
    this.#render();
    this.#bindFilter();
    bindNewClassForm(onAdd);
    dataset.addEventListener("change", () => this.#render());
  }

  getChoice(value) {
    return this.#choices.find((choice) => choice.value === value);
  }

  getKeyHandler(key) {
    if (key === "/" && !getElement("class-filter").hidden) return () => getElement("class-filter").focus();
    const choice = this.#choices.find((other) => other.key === key);
    return choice && (() => choice.button.click());
  }

  // Shows the choice with `value` as selected, or none for null.
  highlightChoice(value) {
    if (this.getChoice(value)?.button.ariaPressed === "true") return;
    for (const choice of this.#choices) choice.button.ariaPressed = choice.value === value;
    this.getChoice(value)?.button.scrollIntoView({ block: "nearest" });
  }

  showCounts(countsByClass) {
    countsByClass.forEach((count, value) => {
      this.getChoice(value)?.button.querySelector(".count").replaceChildren(`${count}×`);
    });
  }

  #render() {
    const classChoices = dataset.classes.map((entry, value) => ({ ...entry, value, key: CLASS_KEYS[value] ?? "" }));
    this.#choices = [...classChoices, ...this.#specialChoices];
    for (const choice of this.#choices) choice.button = this.#createButton(choice);
    getElement("special-choices").replaceChildren(...this.#specialChoices.map((choice) => choice.button));
    getElement("classes").replaceChildren(...classChoices.map((choice) => choice.button));
    getElement("sidebar").classList.toggle("two-columns", classChoices.length > MAX_SINGLE_COLUMN_CLASSES);
    Object.assign(getElement("class-filter"), { hidden: classChoices.length < MIN_FILTERED_CLASSES, value: "" });
  }

  #createButton(choice) {
    return createElement(
      "button",
      // The second click of a double click is ignored.
      { title: choice.name, onclick: (event) => event.detail > 1 || this.#onSelect(choice.value) },
      createElement("kbd", {}, choice.key === " " ? "Space" : choice.key.toUpperCase()),
      createSwatch(choice),
      createElement("span", { className: "name" }, choice.name),
      createElement("span", { className: "count muted" }),
    );
  }

  #bindFilter() {
    const input = getElement("class-filter");
    const applyFilter = () => {
      const words = input.value.toLowerCase().split(/\s+/);
      for (const { name, button } of this.#choices.slice(0, dataset.classes.length)) {
        button.hidden = !words.every((word) => name.toLowerCase().includes(word));
      }
    };
    input.addEventListener("input", applyFilter);
    input.addEventListener("keydown", (event) => {
      const firstMatch = getElement("classes").querySelector("button:not([hidden])");
      const isAccepted = event.key === "Enter" && input.value.trim() && firstMatch;
      if (!isAccepted && event.key !== "Escape") return;
      input.value = "";
      applyFilter();
      input.blur();
      if (isAccepted) firstMatch.click();
    });
  }
}

function bindNewClassForm(onAdd) {
  const input = getElement("new-class");
  input.addEventListener("input", () => input.setCustomValidity(""));
  input.form.addEventListener("submit", async (event) => {
    event.preventDefault();
    try {
      await fetchJson("new-class", { version: "" }, input.value);
      await loadDataset();
    } catch (error) {
      input.setCustomValidity(error.message);
      input.reportValidity();
      return;
    }
    input.value = "";
    input.blur();
    onAdd(dataset.classes.length - 1);
  });
}
