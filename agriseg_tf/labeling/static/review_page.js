// The review page (review.html): every answer as a thumbnail, with the most disputed ones first.

import { dataset, fetchImage, getFrameName } from "./api.js";
import { ClassList, VOID_CHOICE } from "./class_list.js";
import { bindClicks, clamp, createElement, createSwatch, formatCount, getElement, setEnabled, setTexts } from "./dom.js";
import { UNLABELED, VOID } from "./edits.js";
import { bindShortcuts } from "./keyboard.js";
import { Magnifier } from "./magnifier.js";
import { MessageBar } from "./message_bar.js";
import { ReviewController } from "./review_controller.js";
import { SaveQueue } from "./save_queue.js";
import { initializePage } from "./startup.js";

// The fraction of the answers that is listed ahead of the sections by class.
const DISPUTED_FRACTION = 0.1;

await initializePage();
const saveQueue = await SaveQueue.open();
const classList = new ClassList({
  specialChoices: [{ name: "remove the answer", value: UNLABELED, key: "x" }, VOID_CHOICE],
  onSelect: (value) => controller.changeSelected(value),
});
export const controller = new ReviewController(saveQueue);
const magnifier = new Magnifier(getElement("zoom-canvas"), getElement("frame-canvas"));
const messageBar = new MessageBar(saveQueue);
let cardsByAnswer = new Map(); // In display order.
let previousSelection = null;

function getValueName(value) {
  return value === UNLABELED ? "removed" : value === VOID ? "void" : dataset.classes[value]?.name;
}

function createCard(answer) {
  const src = `api/frames/${answer.frame}/thumbnail?x=${answer.x}&y=${answer.y}`;
  const card = createElement(
    "button",
    { className: "answer", onclick: () => controller.selectAnswer(answer) },
    createElement("span", { className: "thumbnail" }, createElement("img", { loading: "lazy", src, alt: "" })),
    createElement("span", { className: "caption" }),
    createElement("span", { className: "prediction" }),
  );
  updateCard(card, answer);
  cardsByAnswer.set(answer, card);
  return card;
}

function updateCard(card, answer) {
  const { value, predicted } = answer;
  const isDisputed = predicted !== null && predicted !== value && value !== UNLABELED;
  const name = createElement("span", { className: "name" }, getValueName(value));
  card.querySelector(".caption").replaceChildren(createSwatch(classList.getChoice(value) ?? {}), name);
  card.querySelector(".prediction").textContent = isDisputed ? `${getValueName(predicted)}?` : "";
  card.title = `${getValueName(value)}, in ${getFrameName(answer.frame)}`;
  card.classList.toggle("removed", value === UNLABELED);
  card.ariaPressed = answer === controller.selected;
}

function createSection(title, answers) {
  const heading = createElement("h2", {}, `${title} (${answers.length})`);
  const grid = createElement("div", { className: "answer-grid" });
  for (const answer of answers) grid.append(createCard(answer));
  return createElement("section", {}, heading, grid);
}

function renderSections() {
  const filter = getElement("shown-class").value;
  const answers = controller.answers.filter(({ value }) => filter === "" || value === Number(filter));
  const disputedCount = controller.isRanked && filter === "" ? Math.ceil(DISPUTED_FRACTION * answers.length) : 0;
  const answersByValue = Map.groupBy(answers.slice(disputedCount), ({ value }) => value);
  cardsByAnswer = new Map();
  getElement("answers").replaceChildren(
    ...(disputedCount ? [createSection("Most disputed", answers.slice(0, disputedCount))] : []),
    ...[...answersByValue].sort(([a], [b]) => a - b).map(([value, group]) => createSection(getValueName(value), group)),
  );
  if (!cardsByAnswer.has(controller.selected)) controller.selectAnswer(cardsByAnswer.keys().next().value ?? null);
}

function renderFilter() {
  const select = getElement("shown-class");
  const { value } = select;
  const options = [...dataset.classes.keys(), VOID].map((index) => new Option(getValueName(index), index));
  select.replaceChildren(new Option("All classes", ""), ...options);
  select.value = value;
}

let loadedFrame = { key: null, image: null };
async function magnifyAnswer(answer) {
  if (answer && answer.frame !== loadedFrame.key) {
    magnifier.showPoint(null, null);
    const image = await fetchImage(answer.frame).catch(() => null);
    if (answer !== controller.selected || !image) return;
    loadedFrame = { key: answer.frame, image };
  }
  magnifier.showPoint(answer && loadedFrame.image, answer);
}

function renderPage() {
  const { answers, selected, progressText } = controller;
  for (const answer of new Set([previousSelection, selected])) {
    if (cardsByAnswer.has(answer)) updateCard(cardsByAnswer.get(answer), answer);
  }
  if (selected !== previousSelection) {
    cardsByAnswer.get(selected)?.scrollIntoView({ block: "nearest" });
    magnifyAnswer(selected);
  }
  previousSelection = selected;
  const counts = dataset.classes.map(() => 0);
  for (const { value } of answers) if (value < counts.length) counts[value]++;
  classList.showCounts(counts);
  classList.highlightChoice(selected?.value ?? null);
  setTexts({
    "frame-name": getFrameName(selected?.frame),
    "encoding-progress": progressText,
    progress: formatCount(answers.filter(({ value }) => value !== UNLABELED).length, "answer"),
  });
  getElement("no-answers").hidden = answers.length > 0 || progressText !== "";
  setEnabled({ undo: controller.undoStack.length, redo: controller.redoStack.length });
  messageBar.render({ error: controller.error, notices: [controller.notice] });
}

function moveSelection(offset) {
  const answers = [...cardsByAnswer.keys()];
  if (!answers.length) return;
  controller.selectAnswer(answers[clamp(answers.indexOf(controller.selected) + offset, 0, answers.length - 1)]);
}

function countColumns() {
  const grid = document.querySelector(".answer-grid");
  return grid ? getComputedStyle(grid).gridTemplateColumns.split(" ").length : 1;
}

const commands = { undo: () => controller.undo(), redo: () => controller.redo(), sort: () => controller.reloadAnswers() };
const removeSelected = () => controller.changeSelected(UNLABELED);
bindClicks(commands);
bindShortcuts(
  classList,
  { delete: removeSelected, backspace: removeSelected, "^z": commands.undo, "^⇧z": commands.redo, "^y": commands.redo },
  {
    arrowleft: () => moveSelection(-1),
    arrowright: () => moveSelection(1),
    arrowup: () => moveSelection(-countColumns()),
    arrowdown: () => moveSelection(countColumns()),
  },
);
getElement("shown-class").addEventListener("change", ({ target }) => {
  target.blur();
  renderSections();
});
controller.addEventListener("load", () => {
  renderFilter();
  renderSections();
});
controller.addEventListener("change", renderPage);
renderFilter();
renderPage();
