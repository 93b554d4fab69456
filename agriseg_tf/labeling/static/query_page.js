// The question page (ask.html): binds its controls to a QueryController.

import { dataset, getFrameName } from "./api.js";
import { ClassList, VOID_CHOICE } from "./class_list.js";
import { bindClicks, createElement, formatCount, getElement, setEnabled, setTexts } from "./dom.js";
import { bindShortcuts } from "./keyboard.js";
import { Magnifier } from "./magnifier.js";
import { MessageBar } from "./message_bar.js";
import { EXAMPLES_PER_CLASS, QueryController, SKIP } from "./query_controller.js";
import { SaveQueue } from "./save_queue.js";
import { initializePage } from "./startup.js";

const PREVIEW_INTERVAL_MS = 1500;

await initializePage();
const saveQueue = await SaveQueue.open();
export const controller = new QueryController(saveQueue);
const magnifier = new Magnifier(getElement("zoom-canvas"), getElement("frame-canvas"));
const messageBar = new MessageBar(saveQueue);
const skipChoice = { name: "", value: SKIP, key: " " };
const classList = new ClassList({
  specialChoices: [skipChoice, VOID_CHOICE],
  onSelect: (value) => controller.selectChoice(value),
  onAdd: (value) => controller.mode === "examples" && controller.selectChoice(value),
});
const rendered = { sample: undefined, lastAnswer: undefined, fitCount: null, nextPreviewTime: 0 };

function getPromptAndHint() {
  const { mode, sample, status, targetClass, isGuided, exampleCount } = controller;
  if (mode === "examples") {
    const needsExamples = isGuided && exampleCount < EXAMPLES_PER_CLASS;
    const progress = needsExamples ? ` (${exampleCount + 1} of ${EXAMPLES_PER_CLASS})` : "";
    const keyHint = isGuided ? "Space skips a class that is not in the frames." : "Enter returns to the questions.";
    return [`Click on ${targetClass}${progress}`, `Varied examples work best: → shows another frame. ${keyHint}`];
  }
  if (sample) {
    const hint = "Press the key of its class. If the mark is on an outline, click beside it to move it.";
    return ["What is at the centre of the mark?", hint];
  }
  if (status?.isExhausted) return ["There is nothing left to ask.", `To train: ${dataset.trainCommand}`];
  return [mode === "loading" ? "Reading the masks…" : "Choosing a question…", ""];
}

function renderPreviews({ previewFrames, fitCount }) {
  if (fitCount === rendered.fitCount || performance.now() < rendered.nextPreviewTime) return;
  Object.assign(rendered, { fitCount, nextPreviewTime: performance.now() + PREVIEW_INTERVAL_MS });
  const container = getElement("previews");
  while (container.children.length > previewFrames.length) container.lastChild.remove();
  previewFrames.forEach((frameKey, index) => {
    const image = container.children[index] ?? container.appendChild(createElement("img", { alt: "", draggable: false }));
    image.onclick = () => controller.showExamples(frameKey);
    image.src = `api/frames/${frameKey}/preview?fit=${fitCount}`;
  });
}

function renderStatus(status) {
  const { encodedFrameCount, frameCount, exampleCounts, priorClasses } = status;
  const source = priorClasses.length ? `${dataset.startingModel}, corrected by your answers` : "your answers so far";
  setTexts({
    "encoding-progress": encodedFrameCount < frameCount ? `${encodedFrameCount} of ${frameCount} frames encoded` : "",
    "preview-caption": `Predictions from ${source}. Click a frame to correct it.`,
  });
  renderPreviews(status);
  if (!exampleCounts) return;
  setTexts({ progress: formatCount(exampleCounts.reduce((sum, count) => sum + count, 0), "answer") });
  classList.showCounts(exampleCounts);
}

function renderLastAnswer(action) {
  if (action === rendered.lastAnswer) return;
  rendered.lastAnswer = action;
  getElement("last-answer").hidden = !action;
  if (!action) return;
  getElement("last-thumbnail").replaceChildren(action.thumbnail);
  setTexts({ "last-class": action.edit.classes[action.edit.runs[3]]?.name ?? "void" });
}

function renderPage() {
  const { mode, sample, status } = controller;
  if (sample !== rendered.sample) magnifier.showPoint(sample?.image, sample?.point);
  rendered.sample = sample;
  const [prompt, hint] = getPromptAndHint();
  setTexts({ prompt, hint, "frame-name": getFrameName(sample?.frameKey) });
  if (status) renderStatus(status);
  renderLastAnswer(controller.lastAnswer);
  skipChoice.button.querySelector(".name").textContent = mode === "examples" ? "not in these frames" : "not sure";
  VOID_CHOICE.button.disabled = mode !== "questions";
  classList.highlightChoice(mode === "examples" && controller.targetClassIndex >= 0 ? controller.targetClassIndex : null);
  for (const id of ["examples", "questions"]) getElement(id).ariaPressed = id === mode;
  getElement("frame-navigation").hidden = mode !== "examples";
  setEnabled({ undo: controller.undoStack.length, redo: controller.redoStack.length });
  const notices = [controller.notice, controller.imageError, ...(status?.notices ?? [])];
  messageBar.render({ error: controller.error, notices });
}

const commands = {
  examples: () => controller.showExamples(),
  questions: () => controller.showQuestions(),
  undo: () => controller.undo(),
  redo: () => controller.redo(),
  previous: () => controller.stepFrame(-1),
  next: () => controller.stepFrame(1),
};
bindClicks(commands);
bindShortcuts(
  classList,
  {
    enter: () => (controller.mode === "questions" ? commands.examples() : commands.questions()),
    backspace: commands.undo,
    "^z": commands.undo,
    "⇧backspace": commands.redo,
    "^⇧z": commands.redo,
    "^y": commands.redo,
  },
  { arrowleft: commands.previous, arrowright: commands.next },
);
for (const canvas of [magnifier.zoomCanvas, magnifier.frameCanvas]) {
  // The second click of a double click is ignored.
  canvas.addEventListener("click", (event) => event.detail > 1 || controller.selectPoint(magnifier.getImagePoint(event)));
}
magnifier.frameCanvas.addEventListener("pointermove", (event) => {
  if (controller.mode !== "examples" || !controller.sample) return;
  magnifier.showPoint(controller.sample.image, magnifier.getImagePoint(event));
});
controller.addEventListener("change", renderPage);
renderPage();
