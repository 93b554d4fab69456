// The page's data and reusable components. Users' text enters the page only as text nodes and DOM properties.

const report = JSON.parse(document.getElementById("page-data").textContent);
const classes = report.classes.map((entry, index) => ({ ...entry, index }));
const frames = report.frame_rows.map(([name, recording, iou, accuracy, suspicion, change, classErrors, labellingName], index) => ({
  index, name, iou, accuracy, suspicion, change, classErrors, labellingName,
  recording: report.recordings[recording]?.[0] ?? "",
  reason: report.reasons[index],
  repair: report.repairs[index],
  thumbnails: report.thumbnails[index],
}));
const baselineName = report.against?.model + (report.against?.model === report.model ? " (baseline)" : "");
const VOID = 255;
const LABELLING_URL = "http://127.0.0.1:8765/#";

// createElement("p.muted", {title: "…"}, "text", child). The properties are optional, and falsy children are skipped.
function createElement(selector, ...children) {
  const [tag, ...classNames] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classNames);
  if (children[0]?.constructor === Object) Object.assign(element, children.shift());
  element.append(...children.flat(Infinity).filter(Boolean));
  return element;
}

const formatScore = (score, digits = 1) => (score == null ? "–" : (100 * score).toFixed(digits));
const formatChange = (change) => (change == null ? "–" : (change <= -0.0005 ? "−" : "+") + formatScore(Math.abs(change)));
const formatFraction = (fraction) => `${Number((100 * fraction).toPrecision(2))}%`;
const formatInteger = (count) => count.toLocaleString("en");
const formatCount = (count, noun) => `${formatInteger(count)} ${noun}${count === 1 ? "" : "s"}`;
const formatInterval = (interval, format = formatScore) => interval?.map((limit) => format(limit)).join(" to ") ?? "";
const computeSum = (values) => values.reduce((total, value) => total + value, 0);
const findMinimum = (items, getKey) => items.filter((item) => getKey(item) != null).sort((a, b) => getKey(a) - getKey(b))[0];
const getClassName = (index) => (classes[index].is_scored ? classes[index].name : "an unscored class");
const quoteShellArgument = (text) => (/^[\w@%+=:,./-]+$/.test(text) ? text : `'${text.replaceAll("'", `'"'"'`)}'`);
const formatLabellingCommand = (...options) =>
  ["agriseg", "label", report.dataset_path, ...options].map(quoteShellArgument).join(" ");

function renderClassChip(index) {
  const [name, color] = index === VOID ? ["void", [0, 0, 0]] : [getClassName(index), classes[index].color];
  return createElement("span.chip", createElement("i", { style: `background: rgb(${color})` }), name);
}

// Draws a score as a dot and its interval as a bar, on an axis from `start` to `end`.
function renderIntervalBar(score, interval, [start, end] = [0, 1], tone = "neutral") {
  if (score == null) return "";
  const toPercent = (value) => (100 * (value - start)) / (end - start);
  return createElement(`div.interval-bar.${tone}`,
    start < 0 && createElement("u", { style: `left: ${toPercent(0)}%` }),
    createElement("i", { style: `left: ${toPercent(interval[0])}%; right: ${100 - toPercent(interval[1])}%` }),
    createElement("b", { style: `left: ${toPercent(score)}%` }));
}

// Renders the first `pageSize` of `items` into `container`, and returns the button that renders more.
function paginateItems(container, items, pageSize, renderItem) {
  const button = createElement("button.show-more");
  button.onclick = () => {
    const renderedCount = container.children.length;
    container.append(...items.slice(renderedCount, renderedCount + Math.max(pageSize, renderedCount)).map(renderItem));
    button.textContent = `Show more (${formatInteger(items.length - container.children.length)} left)`;
    button.hidden = container.children.length >= items.length;
  };
  button.onclick();
  return button;
}

// Each column has a `title` and `renderCell(row)`, and optionally a `tooltip`, a `className`, and for sorting
// `getKey(row)` and `isDescending`. `sortColumn` is the initial sort column.
function renderTable(columns, rows, { sortColumn, pageSize = 25, footer } = {}) {
  const container = createElement("div");
  let isDescending = Boolean(sortColumn?.isDescending);
  const createCell = (tag, column, content) => createElement(column.className ? `${tag}.${column.className}` : tag, content);
  const renderRow = (row) => createElement("tr", columns.map((column) => createCell("td", column, column.renderCell(row))));
  function renderHeader(column) {
    const onclick = () => {
      [sortColumn, isDescending] = [column, sortColumn === column ? !isDescending : Boolean(column.isDescending)];
      updateTable();
      container.querySelector("[aria-sort] button").focus();
    };
    const cell = createCell("th", column, column.getKey ? createElement("button", { onclick }, column.title) : column.title);
    cell.title = column.tooltip ?? "";
    if (sortColumn === column) cell.setAttribute("aria-sort", isDescending ? "descending" : "ascending");
    return cell;
  }
  function compareRows(firstRow, secondRow) {
    const [first, second] = [firstRow, secondRow].map(sortColumn.getKey);
    if (first == null || second == null) return (first == null) - (second == null);
    return (isDescending ? -1 : 1) * ((first > second) - (first < second));
  }
  function updateTable() {
    const body = createElement("tbody");
    const table = createElement("table",
      createElement("thead", createElement("tr", columns.map(renderHeader))),
      body,
      footer && createElement("tfoot", renderRow(footer)));
    const sortedRows = sortColumn ? rows.toSorted(compareRows) : rows;
    container.replaceChildren(createElement("div.scrollable", table), paginateItems(body, sortedRows, pageSize, renderRow));
  }
  updateTable();
  return container;
}

function renderPanelCaption(layer) {
  const renderKey = (className, text) => [" ", createElement(`span.key.${className}`, text)];
  return createElement("figcaption", {
    image: "Image",
    mask: "Mask",
    labels: report.against ? `Prediction of ${report.model}` : "Prediction",
    baseline: `Prediction of ${baselineName}`,
    errors: ["Errors:", renderKey("wrong", "wrong"), renderKey("void", "void")],
    changes: ["Changes:", renderKey("fixed", "now correct"), renderKey("wrong", "now wrong")],
  }[layer]);
}

function renderPanel(thumbnails, layer) {
  const [height, width] = thumbnails.size;
  const [top, left, bottom, right] = (thumbnails.box ?? []).map((edge) => 100 * edge);
  return createElement("figure",
    renderPanelCaption(layer),
    createElement(`div.layers.${layer}`, { style: `aspect-ratio: ${width} / ${height}; --aspect: ${width / height}` },
      createElement("img", { src: thumbnails.image, alt: layer === "image" ? "Image" : "" }),
      layer !== "image" && createElement("img", { src: thumbnails[layer], alt: layer }),
      thumbnails.box && layer === "image" &&
        createElement("i.box", { style: `inset: ${top}% ${100 - right}% ${100 - bottom}% ${left}%` })));
}

const dialog = document.querySelector("dialog");
dialog.onclick = (event) => event.target === dialog && dialog.close();
dialog.addEventListener("click", (event) => event.target.closest("a[href^='#']") && dialog.close());

// Renders a row of panels that opens enlarged in the dialog, under `renderHeading()`.
function renderPanelRow(thumbnails, layers, renderHeading) {
  const renderPanels = () => layers.map((layer) => renderPanel(thumbnails, layer));
  const openDialog = () => {
    dialog.replaceChildren(createElement("div",
      createElement("button.close", { onclick: () => dialog.close(), autofocus: true }, "Close"),
      renderHeading(),
      createElement(`div.panels.count-${layers.length}`, renderPanels()),
      createElement("p.legend", thumbnails.classes.map(renderClassChip))));
    dialog.showModal();
  };
  const onkeydown = (event) => event.key === "Enter" && (event.preventDefault(), openDialog());
  const properties = { onclick: openDialog, onkeydown, tabIndex: 0, title: "Click to enlarge" };
  return createElement("div.panels.zoomable", properties, renderPanels());
}

// The link's parameters are in the fragment, so that they survive the labelling page's token redirect. That page warns
// if it serves another `dataset`, and offers any `repair` as one action.
function renderLabellingActions(frame) {
  if (!frame.labellingName) return "";
  const path = frame.labellingName.split("/").map(encodeURIComponent).join("/");
  const href = `${LABELLING_URL}${path}?${new URLSearchParams({ dataset: report.dataset_path, ...frame.repair })}`;
  const properties = { href, target: "labelling", title: "Requires agriseg label to be running on this dataset" };
  const command = formatLabellingCommand("--frame", frame.labellingName);
  const copyButton = createElement("button", { title: command }, "Copy command");
  copyButton.onclick = () => navigator.clipboard.writeText(command).then(
    () => { copyButton.textContent = "Copied"; },
    () => copyButton.replaceWith(createElement("code", command)));
  return createElement("span.actions",
    createElement("a", properties, `${frame.repair ? "Repair" : "Open"} in agriseg label`), copyButton);
}

function renderFrameCard(frame, layers = ["image", "mask", "labels", "errors"]) {
  const change = frame.change == null ? "" : ` (${formatChange(frame.change)})`;
  const renderHeading = () => [
    createElement("header",
      createElement("h4", frame.name),
      createElement("span.muted", `mIoU ${formatScore(frame.iou)}${change} · pixel accuracy ${formatScore(frame.accuracy)}%`),
      renderLabellingActions(frame)),
    frame.reason && createElement("p.reason", createElement("b", "Suspect mask. "), frame.reason),
  ];
  const confusions = frame.thumbnails.confusions.map(([trueClass, predictedClass, fraction]) =>
    `${getClassName(trueClass)} predicted as ${getClassName(predictedClass)} (${formatFraction(fraction)})`);
  return createElement("article.frame",
    renderHeading(),
    renderPanelRow(frame.thumbnails, layers, renderHeading),
    createElement("p.legend", frame.thumbnails.classes.map(renderClassChip)),
    confusions.length > 0 && createElement("p.muted", `Largest errors, as fractions of the frame: ${confusions.join(", ")}.`));
}

function renderGallery(name, pageSize, layers) {
  const container = createElement(`div.gallery.${name}`);
  const renderItem = (index) => renderFrameCard(frames[index], layers);
  return [container, paginateItems(container, report.galleries[name], pageSize, renderItem)];
}
