// The classes page (classes.html): chooses the first class list, and renames, merges and removes classes later.

import { dataset, fetchJson } from "./api.js";
import { ClassDraft } from "./class_draft.js";
import { bindClicks, createElement, createSwatch, formatCount, getElement, setEnabled, setTexts } from "./dom.js";
import { initializePage, retryUntilLoaded } from "./startup.js";

const PAGES = ["", "index.html", "ask.html", "review.html"];

await initializePage({ requiresClasses: false });
let settings; // The server's current `classes` and `model`, with the available `presets`, `models` and `roles`.
let draft;
let savedJson; // The draft before any change.

async function loadSettings() {
  settings = await retryUntilLoaded(() => fetchJson("classes", { version: "" }));
  resetDraft();
}

function resetDraft() {
  draft = new ClassDraft(settings);
  savedJson = JSON.stringify(draft);
  renderPage();
}

const hasChanges = () => JSON.stringify(draft) !== savedJson;

function showError(message) {
  setTexts({ "error-text": message });
  getElement("error").hidden = !message;
}

function createClassOptions(excludedRow) {
  return draft.rows.flatMap((row, index) => (row === excludedRow ? [] : [new Option(row.name, index)]));
}

// Removes an unused class at once. For a class with labeled pixels, asks what becomes of them.
function requestRemoval(row) {
  const pixelCount = draft.countPixels(row);
  if (!pixelCount) {
    draft.removeRow(row);
    return renderPage();
  }
  const [dialog, targetSelect] = [getElement("removal-dialog"), getElement("removal-target")];
  setTexts({ "removal-question": `'${row.name}' labels ${formatCount(pixelCount, "pixel")}. What should they become?` });
  targetSelect.replaceChildren(...createClassOptions(row));
  const closeAfter = (action) => () => {
    action();
    dialog.close();
    renderPage();
  };
  getElement("removal-merge").onclick = closeAfter(() => draft.mergeRow(row, draft.rows[targetSelect.value]));
  getElement("removal-void").onclick = closeAfter(() => draft.voidRow(row));
  setEnabled({ "removal-merge": draft.rows.length > 1 });
  dialog.showModal();
}

function createTableRow(row) {
  const nameInput = createElement("input", { value: row.name, ariaLabel: "Class name", autocomplete: "off" });
  nameInput.addEventListener("input", () => {
    row.name = nameInput.value;
    renderSummary();
  });
  const roleOptions = settings.roles.map((role) => new Option(role, role, false, role === row.role));
  const roleSelect = createElement("select", { ariaLabel: "Role" }, new Option("no role", ""), ...roleOptions);
  roleSelect.addEventListener("change", () => {
    row.role = roleSelect.value || null;
    renderSummary();
  });
  const mergeSelect = createElement("select", { ariaLabel: "Merge into", className: "merge" });
  mergeSelect.add(new Option("Merge into…", ""));
  // The options are built on demand: names may have been edited, and 254 classes would need 64,000 of them.
  for (const type of ["focus", "pointerenter"]) {
    mergeSelect.addEventListener(type, () => mergeSelect.replaceChildren(mergeSelect[0], ...createClassOptions(row)));
  }
  mergeSelect.addEventListener("change", () => {
    draft.mergeRow(row, draft.rows[mergeSelect.value]);
    renderPage();
  });
  const pixelCount = draft.countPixels(row);
  const usage = pixelCount ? formatCount(pixelCount, "pixel") : settings.hasLabels ? "unused" : "";
  const mergedNames = row.sources.length > 1 ? `merges ${row.sources.join(", ")}` : "";
  const cells = [
    createSwatch(row),
    nameInput,
    roleSelect,
    createElement("span", { className: "muted" }, [usage, mergedNames].filter(Boolean).join("; ")),
    mergeSelect,
    createElement("button", { onclick: () => requestRemoval(row) }, "Remove"),
  ];
  return createElement("tr", {}, ...cells.map((cell) => createElement("td", {}, cell)));
}

function createPresetButton(preset) {
  const selectPreset = () => {
    draft = new ClassDraft(preset);
    renderPage();
  };
  const names = preset.classes.map(({ name }) => name).join(", ");
  return createElement(
    "button",
    { onclick: selectPreset, ariaPressed: preset.preset === draft.preset, title: names },
    createElement("b", {}, preset.preset),
    createElement("span", { className: "muted" }, names),
  );
}

function renderSummary() {
  const hasLivingClass = draft.rows.some(({ role }) => role === "living");
  const warnings = [
    draft.voided.length ? `The pixels of ${draft.voided.join(", ")} will become void.` : "",
    draft.rows.length && !hasLivingClass ? "No class has the role 'living', so nothing marks people or animals." : "",
  ];
  setTexts({ "class-warnings": warnings.join(" ").trim() });
  setEnabled({ reset: hasChanges() });
  showError("");
}

function renderPage() {
  const isFirstList = !settings.classes.length;
  setTexts({
    heading: isFirstList ? "Which classes do you want to label?" : "Classes",
    save: isFirstList ? "Start labelling" : "Save",
  });
  getElement("class-editor").hidden = false;
  getElement("page-links").hidden = isFirstList;
  getElement("preset-section").hidden = settings.hasLabels;
  getElement("presets").replaceChildren(...settings.presets.map(createPresetButton));
  getElement("class-rows").replaceChildren(...draft.rows.map(createTableRow));
  getElement("remove-unused").hidden = !settings.hasLabels || draft.rows.every((row) => draft.countPixels(row));
  const modelOptions = settings.models.map((name) => new Option(name, name, false, name === draft.model));
  getElement("starting-model").replaceChildren(new Option("no model", ""), ...modelOptions);
  renderSummary();
}

function addTypedClass() {
  const input = getElement("new-class");
  if (input.value.trim()) draft.addRow(input.value.trim());
  input.value = "";
  renderPage();
}

async function saveDraft() {
  addTypedClass();
  setEnabled({ save: false });
  try {
    await fetchJson("classes", { version: settings.version }, JSON.stringify(draft));
    savedJson = JSON.stringify(draft);
    const nextPage = new URLSearchParams(location.search).get("next");
    if (PAGES.includes(nextPage)) return location.assign(`./${nextPage}${location.hash}`);
    await loadSettings();
    setTexts({ "class-warnings": `Saved ${formatCount(settings.classes.length, "class", "classes")} in ${dataset.name}.` });
  } catch (error) {
    if (!error.message) await loadSettings();
    showError(error.message || "The class list was changed elsewhere. This is the current list; nothing was saved.");
  }
  setEnabled({ save: true });
}

await loadSettings();
bindClicks({
  save: saveDraft,
  reset: resetDraft,
  "removal-cancel": () => getElement("removal-dialog").close(),
  "remove-unused": () => {
    draft.rows = draft.rows.filter((row) => draft.countPixels(row));
    renderPage();
  },
});
getElement("new-class").form.addEventListener("submit", (event) => {
  event.preventDefault();
  addTypedClass();
});
getElement("starting-model").addEventListener("change", ({ target }) => {
  draft.model = target.value || null;
  renderSummary();
});
addEventListener("beforeunload", (event) => hasChanges() && event.preventDefault());
if (!settings.classes.length) getElement("new-class").focus();
