// The page's sections, from top to bottom.

const scoredClasses = classes.filter((entry) => entry.is_scored);
const suspects = frames.filter((frame) => frame.reason).sort((first, second) => second.suspicion - first.suspicion);
const recordings = report.recordings.map(([name, frameCount, [iou, ...interval], byClass]) =>
  ({ name, frameCount, iou, interval: iou == null ? null : interval, byClass }));
const VERDICT_TONES = { better: "good", worse: "bad", "within noise": "neutral" };

const countObjects = (entry, key) => computeSum(Object.values(entry.objects).map((counts) => counts[key]));
const countMissedObjects = (entry) => countObjects(entry, "count") - countObjects(entry, "found");
const createScoreColumn = (title, getKey, tooltip) => ({ title, tooltip, getKey, renderCell: (row) => formatScore(getKey(row)) });
const createCountColumn = (title, getKey) =>
  ({ title, getKey, isDescending: true, renderCell: (row) => formatInteger(getKey(row)) });
const createIntervalColumns = (getScore, getInterval, axis, format = formatScore, getTone = () => "neutral") => [
  { title: "95% interval", className: "muted", renderCell: (row) => formatInterval(getInterval(row), format) },
  { title: "", className: "wide", renderCell: (row) => renderIntervalBar(getScore(row), getInterval(row), axis, getTone(row)) },
];
const createFramesLink = (filters, ...content) =>
  createElement("a", { href: "#frames", onclick: () => setFrameFilters(filters) }, content);
const classColumn = {
  title: "Class", className: "text", getKey: (row) => row.index,
  renderCell: (row) => row.title ?? createFramesLink({ classIndex: row.index }, renderClassChip(row.index)),
};

function renderSection(id, title, description, ...content) {
  document.querySelector("nav").append(createElement("a", { href: `#${id}` }, title));
  return createElement("section", { id }, createElement("h2", title), createElement("p.muted", description), content);
}

function renderSummary() {
  const renderTile = (id, title, value, detail) => createElement("a.tile", { href: `#${id}` },
    createElement("span.muted", title), createElement("b", value), createElement("span", detail));
  const renderList = (lines) => createElement("ul", lines.map((line) => createElement("li", line)));
  const worstClass = findMinimum(classes, (entry) => entry.iou);
  const worstRecording = recordings.length > 1 && findMinimum(recordings, (entry) => entry.iou);
  const suspectDetail = `of ${formatInteger(report.frames)}${report.weak_model_warning ? "; the model is too weak to judge" : ""}`;
  const warnings = report.dataset_warnings;
  document.title = `${report.model} on ${report.dataset}, ${report.split}`;
  return [
    createElement("h1", report.model),
    createElement("p.muted", `${formatCount(report.frames, `${report.split} frame`)} of ${report.dataset}`),
    createElement("div.tiles",
      renderTile("classes", "mIoU", formatScore(report.mean_iou), `95% interval ${formatInterval(report.mean_iou_interval)}`),
      report.against && renderTile("against", `Against ${baselineName}`, formatChange(report.against.change), report.against.verdict),
      renderTile("classes", "Worst class", formatScore(worstClass.iou), worstClass.name),
      worstRecording && renderTile("recordings", "Worst recording", formatScore(worstRecording.iou), worstRecording.name),
      renderTile("worst", "Pixel accuracy", `${formatScore(report.pixel_accuracy)}%`, "excluding void"),
      renderTile("suspects", "Suspect masks", formatInteger(suspects.length), suspectDetail)),
    report.notes.length > 0 && createElement("div.warning", renderList(report.notes)),
    warnings.length > 0 && createElement("details.warning", { open: warnings.length < 4 },
      createElement("summary", `${formatCount(warnings.length, "warning")} about the dataset`), renderList(warnings)),
  ];
}

function renderTopConfusion({ index, pixels }) {
  const errorCounts = report.confusion[index]?.map((count, predicted) => (predicted === index ? 0 : count)) ?? [0];
  const maxCount = Math.max(...errorCounts);
  return maxCount > 0 &&
    [renderClassChip(errorCounts.indexOf(maxCount)), createElement("span.muted", ` ${formatFraction(maxCount / pixels)}`)];
}

function renderClassSection() {
  const linkToObjects = (row, text) =>
    row.title ? text : createElement("a", { href: "#objects", onclick: () => selectObjectClass(row.index) }, text);
  const totalPixels = computeSum(classes.map((entry) => entry.pixels));
  const columns = [
    classColumn,
    createScoreColumn("IoU", (row) => row.iou, "The intersection of the class's true and predicted pixels, over their union"),
    ...createIntervalColumns((row) => row.iou, (row) => row.iou_interval),
    createScoreColumn("Precision", (row) => row.precision, "The fraction of the class's predicted pixels that are correct"),
    createScoreColumn("Recall", (row) => row.recall, "The fraction of the class's true pixels that are found"),
    createScoreColumn("Boundary F", (row) => row.boundary_f, "The F-score of the class's boundary pixels"),
    { title: "Pixels", getKey: (row) => row.pixels, renderCell: (row) => row.pixels > 0 && formatFraction(row.pixels / totalPixels) },
    {
      title: "Missed objects", getKey: countMissedObjects, isDescending: true,
      renderCell: (row) => countObjects(row, "count") > 0 &&
        linkToObjects(row, `${formatInteger(countMissedObjects(row))} of ${formatInteger(countObjects(row, "count"))}`),
    },
    {
      title: "False positives", getKey: (row) => countObjects(row, "made_up"), isDescending: true,
      renderCell: (row) => linkToObjects(row, formatInteger(countObjects(row, "made_up"))),
    },
    { title: "Most confused with", className: "text", renderCell: renderTopConfusion },
  ];
  const footer = {
    title: "All", iou: report.mean_iou, iou_interval: report.mean_iou_interval, precision: report.mean_precision,
    recall: report.mean_recall, boundary_f: report.boundary_f, objects: report.objects,
  };
  return renderSection("classes", "Classes",
    "Scores are percentages. An interval is the likely range of the score on similar footage: it is wide for few " +
    "frames, rare classes and dissimilar recordings. Click a class to list the frames in which it fails.",
    renderTable(columns, scoredClasses, { pageSize: 40, footer }));
}

function renderRecordingSection() {
  if (!recordings.length) return "";
  const renderClassCell = (scores) => scores && createElement("div.heatmap-cell",
    { style: `--score: ${scores[0]}` }, formatScore(scores[0], 0),
    createElement("small", scores.slice(1).map((limit) => formatScore(limit, 0)).join("–")));
  const iouColumn = createScoreColumn("mIoU", (row) => row.iou);
  const columns = [
    {
      title: "Recording", className: "text", getKey: (row) => row.name,
      renderCell: (row) => createFramesLink({ query: row.name, isExact: true }, row.name),
    },
    createCountColumn("Frames", (row) => row.frameCount),
    iouColumn,
    ...createIntervalColumns((row) => row.iou, (row) => row.interval),
    ...classes.filter((entry) => entry.pixels).map(({ name, index }) => ({
      title: name, className: "centered", getKey: (row) => row.byClass[index]?.[0],
      renderCell: (row) => renderClassCell(row.byClass[index]),
    })),
  ];
  return renderSection("recordings", "Recordings",
    "The worst first, with each class's IoU and its interval. A mean covers the classes that the recording contains.",
    renderTable(columns, recordings, { sortColumn: iouColumn, pageSize: 12 }));
}

function renderComparisonSection() {
  const { against } = report;
  if (!against) return "";
  const rows = classes.filter((entry) => entry.iou != null)
    .map(({ index, name, iou }) => ({ ...against.classes[name], index, modelIou: iou }));
  const footer = { ...against, title: "All", iou: against.mean_iou, modelIou: report.mean_iou };
  const axisLimit = Math.max(0.01, ...[footer, ...rows].flatMap((row) => row.interval.map(Math.abs)));
  const getTone = (row) => VERDICT_TONES[row.verdict];
  const columns = [
    classColumn,
    { ...createScoreColumn(report.model, (row) => row.modelIou), className: "model" },
    { ...createScoreColumn(baselineName, (row) => row.iou), className: "model" },
    { title: "Change", getKey: (row) => row.change, renderCell: (row) => formatChange(row.change) },
    ...createIntervalColumns((row) => row.change, (row) => row.interval, [-axisLimit, axisLimit], formatChange, getTone),
    { title: "Verdict", className: "text", renderCell: (row) => createElement(`span.${getTone(row)}`, row.verdict) },
  ];
  const renderChangedFrames = (name, sign) => [
    createElement("h3", `${formatCount(frames.filter((frame) => sign * frame.change > 0).length, "frame")} got ${name}`),
    renderGallery(name, 2, ["image", "mask", "baseline", "labels", "changes"]),
  ];
  return renderSection("against", "Comparison",
    `The IoU of ${report.model} minus that of ${baselineName}, on the same frames. ` +
    "A change is significant if its interval excludes zero.",
    renderTable(columns, rows, { pageSize: 40, footer }), renderChangedFrames("worse", -1), renderChangedFrames("better", 1));
}

function renderWorstFrameSection() {
  return renderSection("worst", "Worst frames", "The lowest mIoU first. Click to enlarge.", renderGallery("worst", 4));
}

const objectClassButtons = createElement("div.class-buttons");
const objectErrors = createElement("div");

function renderObjectCrop(crop) {
  const frame = frames[crop.frame];
  const description = `${crop.kind === "missed" ? "predicted as" : "the mask has"} ${getClassName(crop.confused_class)}`;
  const renderHeading = () => createElement("header",
    createElement("h4", createFramesLink({ classIndex: crop.class, query: frame.name, isExact: true }, frame.name)),
    createElement("span.muted", `${description} · ${formatFraction(crop.area_fraction)} of the frame`));
  return createElement("article", renderHeading(), renderPanelRow(crop, ["image", "mask", "labels"], renderHeading));
}

function selectObjectClass(classIndex) {
  const entry = classes[classIndex];
  function renderColumn(kind, title, formatCounts) {
    const sizes = Object.entries(entry.objects).reverse().map(([size, counts]) => `${formatCounts(counts)} ${size}`);
    const crops = report.crops.filter((crop) => crop.kind === kind && crop.class === classIndex);
    return createElement(`div.${kind}`,
      createElement("h3", `${title}: ${entry.name}`), createElement("p.muted", sizes.join(", ")), crops.map(renderObjectCrop));
  }
  [...objectClassButtons.children].forEach((button, index) => button.setAttribute("aria-pressed", index === classIndex));
  const frameCount = frames.filter((frame) => frame.classErrors[classIndex]).length;
  objectErrors.replaceChildren(
    createElement("p", createFramesLink({ classIndex }, `List the ${formatCount(frameCount, "frame")} with errors in ${entry.name}`)),
    createElement("div.object-errors",
      renderColumn("missed", "Missed", ({ count, found }) => `${formatInteger(count - found)} of ${formatInteger(count)}`),
      renderColumn("false-positive", "False positives", (counts) => formatInteger(counts.made_up))));
}

function renderObjectSection() {
  objectClassButtons.append(...scoredClasses.map(({ index }) =>
    createElement("button", { onclick: () => selectObjectClass(index) }, renderClassChip(index))));
  selectObjectClass(findMinimum(classes, (entry) => entry.iou).index);
  return renderSection("objects", "Objects",
    "A region of the mask is missed, and a predicted region is a false positive, if over half of it is misclassified. " +
    "The largest are shown. Small is from 0.01% of the frame, medium from 0.1% and large from 1%.",
    objectClassButtons, objectErrors);
}

function renderSuspectSection() {
  const unrenderedSuspects = suspects.slice(report.galleries.suspects.length);
  return renderSection("suspects", "Suspect masks",
    suspects.length
      ? "Masks that seem incorrect, the most likely first. Compare each with its image, because the model may be wrong instead."
      : "No mask was flagged.",
    report.weak_model_warning && createElement("p.warning", report.weak_model_warning),
    suspects.length > 0 && report.dataset_path && createElement("p",
      "To correct them, run ", createElement("code", formatLabellingCommand()), " and open the address that it prints. " +
      "While it runs, each link here opens its frame, and a swapped, flipped or shifted mask is repaired with one click."),
    renderGallery("suspects", 6),
    unrenderedSuspects.length > 0 && [
      createElement("h3", `${formatInteger(unrenderedSuspects.length)} more, without thumbnails`),
      renderFrameTable(unrenderedSuspects, "Suspicion"),
    ]);
}

function createClassErrorColumns(classIndex) {
  const getCounts = (frame) => frame.classErrors[classIndex];
  return [
    createScoreColumn("Class IoU", (frame) => getCounts(frame)[0] / computeSum(getCounts(frame))),
    createCountColumn("Wrong pixels", (frame) => getCounts(frame)[1] + getCounts(frame)[2]),
    createCountColumn("Missed", (frame) => getCounts(frame)[1]),
    createCountColumn("False positive", (frame) => getCounts(frame)[2]),
  ];
}

function renderFrameTable(rows, sortTitle, extraColumns = []) {
  const openFrame = (frame) => renderFrameCard(frame).querySelector(".zoomable").click();
  const renderName = (frame) =>
    frame.thumbnails ? createElement("button.link", { onclick: () => openFrame(frame) }, frame.name) : frame.name;
  const columns = [
    { title: "Frame", className: "text", getKey: (frame) => frame.index, renderCell: renderName },
    recordings.length > 0 &&
      { title: "Recording", className: "text", getKey: (frame) => frame.recording, renderCell: (frame) => frame.recording },
    ...extraColumns,
    createScoreColumn("mIoU", (frame) => frame.iou),
    report.against && { title: "Change", getKey: (frame) => frame.change, renderCell: (frame) => formatChange(frame.change) },
    createScoreColumn("Pixel accuracy", (frame) => frame.accuracy),
    {
      title: "Suspicion", getKey: (frame) => frame.suspicion, isDescending: true,
      // Rounded down, so that only a suspect shows 0.50.
      renderCell: (frame) => (Math.floor(100 * frame.suspicion) / 100).toFixed(2),
    },
    { title: "", className: "prose", renderCell: (frame) => [frame.reason, " ", renderLabellingActions(frame)] },
  ].filter(Boolean);
  return renderTable(columns, rows, { sortColumn: columns.find((column) => column.title === sortTitle) });
}

const searchInput = createElement("input",
  { type: "search", placeholder: "Find a frame or recording", ariaLabel: "Find a frame or recording" });
const classSelect = createElement("select", { ariaLabel: "Filter by class" },
  new Option("All classes", ""), scoredClasses.map(({ name, index }) => new Option(`Errors in ${name}`, index)));
const frameResults = createElement("div");

// `query` is a substring of a frame's name or recording, or with `isExact` equal to one of them.
function setFrameFilters({ query = "", classIndex = "", isExact = false }) {
  if (searchInput.value !== query) searchInput.value = query;
  classSelect.value = classIndex;
  const hasClass = classIndex !== "";
  const matchesQuery = (text) => (isExact ? text === query : text.toLowerCase().includes(query.trim().toLowerCase()));
  const rows = frames.filter((frame) =>
    (!hasClass || frame.classErrors[classIndex]) && [frame.name, frame.recording].some(matchesQuery));
  const tableOptions = hasClass ? ["Wrong pixels", createClassErrorColumns(classIndex)] : ["mIoU"];
  frameResults.replaceChildren(rows.length ? renderFrameTable(rows, ...tableOptions) : createElement("p.muted", "No frame matches."));
}

function renderFrameSection() {
  searchInput.oninput = classSelect.onchange = () => setFrameFilters({ query: searchInput.value, classIndex: classSelect.value });
  setFrameFilters({});
  return renderSection("frames", "All frames", "Click a heading to sort. Frames in blue have thumbnails in this page.",
    createElement("div.filters", searchInput, classSelect), frameResults);
}

const sectionRenderers = [
  renderSummary, renderClassSection, renderRecordingSection, renderComparisonSection, renderWorstFrameSection,
  renderObjectSection, renderSuspectSection, renderFrameSection,
];
document.querySelector("main").replaceWith(createElement("main", sectionRenderers.map((render) => render())));
