// The painting page (index.html): binds its controls to a FrameEditor.

import { dataset } from "./api.js";
import { ClassList, VOID_CHOICE } from "./class_list.js";
import { bindClicks, formatCount, getElement, setEnabled, setTexts } from "./dom.js";
import { UNLABELED, findCurrentClass } from "./edits.js";
import { FrameEditor } from "./frame_editor.js";
import { FrameView } from "./frame_view.js";
import { fillGapsFromNeighbors, fillGapsWithValue, findGapBoxes } from "./gaps.js";
import { bindShortcuts } from "./keyboard.js";
import { MessageBar } from "./message_bar.js";
import { bindPointerInput } from "./pointer_input.js";
import { ProgressStrip } from "./progress_strip.js";
import { RepairControls, formatFrameLink, parseFrameLink } from "./repair_controls.js";
import { SaveQueue } from "./save_queue.js";
import { initializePage } from "./startup.js";

// From this labeled fraction on, gaps are highlighted without being asked for, since they are easy to miss.
const AUTO_HIGHLIGHT_FRACTION = 0.95;

await initializePage();
const saveQueue = await SaveQueue.open();
const classList = new ClassList({
  specialChoices: [VOID_CHOICE, { name: "eraser", value: UNLABELED, key: "x" }],
  onSelect: (value) => tools.selectValue(value),
  onAdd: (value) => tools.selectValue(value),
});
const view = new FrameView(getElement("stage"), getElement("image"), getElement("overlay"));
export const editor = new FrameEditor(view, saveQueue);
const messageBar = new MessageBar(saveQueue);
const repairControls = new RepairControls(editor);
const progressStrip = new ProgressStrip(getElement("progress-strip"), (index) => editor.openFrame(index));
let linkNotice = "";
let linkedFrameKey = null;
let statistics = { contentVersion: undefined };

const tools = {
  activeTool: "regions",
  value: 0,
  classes: dataset.classes, // The list that `value` indexes.
  isSpaceHeld: false,
  lastPointerEvent: null,

  get brushSize() {
    const step = getElement("brush-size").valueAsNumber;
    return Math.max(step + 1, Math.round(2 ** (step / 3)));
  },

  selectTool(name) {
    this.activeTool = name;
    for (const id of ["regions", "brush", "fill"]) getElement(id).ariaPressed = id === name;
    getElement("region-size-control").hidden = name === "brush";
    getElement("brush-size-control").hidden = name !== "brush";
    getElement("brush-cursor").hidden = true;
    view.showsRegions = name === "regions";
    view.invalidate();
  },

  selectValue(value) {
    Object.assign(this, { value, classes: dataset.classes });
    classList.highlightChoice(value);
  },

  showHoveredClass(event) {
    this.lastPointerEvent = event;
    const { layer } = editor;
    const pixel = layer && event ? layer.getPixelIndex(view.getFramePoint(event)) : -1;
    const value = pixel < 0 ? UNLABELED : layer.getDisplayedValue(pixel, view.showsProposals);
    const name = value === UNLABELED ? "" : classList.getChoice(value).name;
    setTexts({ "hovered-class": name && layer.labels[pixel] === UNLABELED ? `${name} (proposed)` : name });
  },
};

function getRegionCount() {
  return Math.round(dataset.defaultRegionCount * 2 ** (-getElement("region-size").valueAsNumber / 2));
}

function openNextUnfinished() {
  const { frameStates, frameIndex } = editor;
  const distance = (frameStates.slice(frameIndex + 1) + frameStates.slice(0, frameIndex)).search(/[^d]/);
  if (distance >= 0) editor.openFrame((frameIndex + 1 + distance) % frameStates.length);
}

function stepToolSize(steps) {
  const slider = getElement(tools.activeTool === "brush" ? "brush-size" : "region-size");
  slider.stepUp(steps);
  slider.dispatchEvent(new Event("input"));
}

function followLink() {
  const link = parseFrameLink(location.hash);
  const { frameName, parameters } = link;
  const index = dataset.frames.findIndex((frame) => frame.name === frameName);
  const openLinkedFrame = () => {
    repairControls.closeBanner();
    linkNotice = frameName && index < 0 ? `${dataset.name} has no frame named ${frameName}.` : "";
    editor.openFrame(index >= 0 ? index : Math.max(editor.frameStates.search(/[^d]/), 0));
    if (index >= 0 && parameters.repair) repairControls.offerRepair(editor.frameKey, parameters);
  };
  // The URL drops the link's query, so that the same link can be followed again and a reload does not repeat it.
  linkedFrameKey = null;
  if ((parameters.dataset ?? dataset.directory) === dataset.directory) {
    openLinkedFrame();
  } else {
    repairControls.closeBanner();
    if (!editor.frameKey) editor.openFrame(Math.max(editor.frameStates.search(/[^d]/), 0));
    repairControls.warnAboutDataset(link, index >= 0 ? openLinkedFrame : null);
  }
  renderPage();
}

// Returns the open frame's pixel counts, which are recomputed only when its content changes.
function getStatistics() {
  const { contentVersion, layer } = editor;
  if (statistics.contentVersion !== contentVersion) statistics = { contentVersion, ...layer?.countPixels() };
  return statistics;
}

function renderGaps() {
  const { layer } = editor;
  const { labeled } = getStatistics();
  const hasGaps = labeled > 0 && labeled < layer.labels.length;
  const isNearlyDone = hasGaps && labeled >= AUTO_HIGHLIGHT_FRACTION * layer.labels.length;
  const showsGaps = isNearlyDone || (hasGaps && getElement("show-gaps").checked);
  if (showsGaps) statistics.gapBoxes ??= findGapBoxes(layer);
  view.highlightGaps(showsGaps ? statistics.gapBoxes : null);
  const pixelText = hasGaps ? `${formatCount(layer.labels.length - labeled, "pixel")} unlabelled` : "";
  const gapText = showsGaps ? `, in ${formatCount(statistics.gapBoxes.length, "gap")}` : "";
  setTexts({ "gap-summary": hasGaps ? pixelText + gapText : labeled ? "No gaps" : "No labels yet" });
  getElement("gaps").classList.toggle("highlighted", showsGaps);
  setEnabled({ "fill-gaps-nearest": hasGaps, "fill-gaps-selected": hasGaps });
}

function renderPage() {
  const { layer, frameStates, frameIndex, history: { undoStack, redoStack } } = editor;
  const frame = dataset.frames[frameIndex];
  const { labeled, proposed, proposedVoid } = getStatistics();
  const formatPercent = (pixelCount, round) => `${round((100 * pixelCount) / layer.labels.length)}%`;
  const countFrames = (state) => frameStates.split(state).length - 1;
  const doneCount = countFrames("d");
  setTexts({
    "frame-name": `${frameIndex + 1} of ${frameStates.length}: ${frame.name}`,
    progress: `${doneCount} done, ${countFrames("s")} started`,
    coverage: layer ? `${formatPercent(labeled, Math.floor)} labelled` : "",
    "proposed-void":
      view.showsProposals && proposedVoid ? `${formatPercent(proposedVoid, Math.ceil)} proposed as void` : "",
    "region-pixels": layer ? `${Math.round(Math.sqrt(layer.labels.length / getRegionCount()))} px` : "",
    "brush-pixels": `${tools.brushSize} px`,
  });
  tools.showHoveredClass(tools.lastPointerEvent);
  const doneNotice = doneCount === frameStates.length ? `Every frame is done. To train: ${dataset.trainCommand}` : "";
  const proposalNotices = view.showsProposals ? [editor.notice, ...dataset.warnings] : [];
  const { error, deferredStrokeCount } = editor;
  const notices = [linkNotice, doneNotice, ...proposalNotices];
  messageBar.render({ error, notices, deferredEditCount: deferredStrokeCount });
  setEnabled({
    undo: undoStack.length,
    redo: redoStack.length,
    revert: layer?.revertTarget && (labeled || layer.revertTarget === "mask"),
    repair: labeled,
    accept: view.showsProposals && proposed,
    previous: frameIndex > 0,
    next: frameIndex + 1 < frameStates.length,
    "next-unfinished": doneCount + (frameStates[frameIndex] !== "d") < frameStates.length,
  });
  // Updating the URL on every render would overwrite a link whose "hashchange" event is still queued.
  if (linkedFrameKey !== frame.key) history.replaceState(null, "", formatFrameLink(frame.name));
  linkedFrameKey = frame.key;
  renderGaps();
  progressStrip.render(frameStates, frameIndex);
}

function applyViewSettings() {
  view.opacity = getElement("opacity").valueAsNumber / 100;
  view.showsProposals = getElement("show-proposals").checked;
  view.invalidate();
  renderPage();
}

function setKeyHeld(key, isHeld) {
  if (key === "h") getElement("overlay").hidden = isHeld;
  if (key !== " ") return;
  tools.isSpaceHeld = isHeld;
  getElement("stage").classList.toggle("panning", isHeld);
}

const commands = {
  regions: () => tools.selectTool("regions"),
  brush: () => tools.selectTool("brush"),
  fill: () => tools.selectTool("fill"),
  undo: () => editor.undo(),
  redo: () => editor.redo(),
  revert: () => editor.revertFrame(),
  fit: () => view.fitFrame(),
  accept: () => editor.acceptProposals(),
  previous: () => editor.openFrame(editor.frameIndex - 1),
  next: () => editor.openFrame(editor.frameIndex + 1),
  "next-unfinished": openNextUnfinished,
  "fill-gaps-nearest": () => editor.replaceLabels(fillGapsFromNeighbors, { isConditional: true }),
  "fill-gaps-selected": () =>
    editor.replaceLabels((layer) => fillGapsWithValue(layer, tools.value), { isConditional: true }),
};
bindClicks(commands);
bindShortcuts(
  classList,
  {
    s: commands.regions,
    b: commands.brush,
    f: commands.fill,
    n: openNextUnfinished,
    g: () => getElement("show-proposals").click(),
    m: () => getElement("show-gaps").click(),
    h: () => setKeyHeld("h", true),
    " ": () => setKeyHeld(" ", true),
    home: commands.fit,
    enter: commands.accept,
    "⇧enter": commands["fill-gaps-nearest"],
    "^z": commands.undo,
    "^⇧z": commands.redo,
    "^y": commands.redo,
  },
  {
    "[": () => stepToolSize(-1),
    "]": () => stepToolSize(1),
    "+": () => view.zoomBy(1.5),
    "=": () => view.zoomBy(1.5),
    "-": () => view.zoomBy(1 / 1.5),
    arrowleft: commands.previous,
    arrowright: commands.next,
  },
);
bindPointerInput(editor, tools, getElement("brush-cursor"));
for (const id of ["opacity", "show-proposals", "show-gaps", "brush-size"]) {
  getElement(id).addEventListener("input", applyViewSettings);
}
getElement("region-size").addEventListener("input", () => editor.setRegionCount(getRegionCount()));
dataset.addEventListener("change", () => {
  const { value, classes } = tools;
  tools.selectValue(value >= UNLABELED ? value : Math.max(findCurrentClass(classes[value], classes), 0));
});
addEventListener("hashchange", followLink);
addEventListener("keyup", (event) => setKeyHeld(event.key.toLowerCase(), false));
addEventListener("blur", () => ["h", " "].forEach((key) => setKeyHeld(key, false)));
editor.addEventListener("change", renderPage);

tools.selectTool("regions");
tools.selectValue(0);
followLink();
applyViewSettings();
