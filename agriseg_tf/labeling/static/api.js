// HTTP client for the labeling server, and the dataset description that it returns.

const SLOW_REQUEST_MS = 4000;
const REQUEST_TIMEOUT_MS = 60000;
const HTTP_FORBIDDEN = 403;
const HTTP_CONFLICT = 409;

// Dispatches "change" when the class list or the frame list changes.
export const dataset = new EventTarget();
// Dispatches "change" when `slowRequestCount` changes.
export const connection = Object.assign(new EventTarget(), { slowRequestCount: 0 });

export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

function addSlowRequests(count) {
  connection.slowRequestCount += count;
  connection.dispatchEvent(new Event("change"));
}

// Sends a GET, or a POST if `body` is defined. A thrown error has the HTTP `status`, if there was a response.
// Its message is empty if `dataset` was stale; `dataset` has then been reloaded, and the caller can retry.
export async function sendRequest(path, query = {}, body = undefined) {
  const headers = { "Content-Type": "application/octet-stream" };
  const options = body === undefined ? {} : { method: "POST", headers, body };
  const url = `api/${path}?${new URLSearchParams({ version: dataset.version ?? "", ...query })}`;
  let isSlow = false;
  const timer = setTimeout(() => {
    isSlow = true;
    addSlowRequests(1);
  }, SLOW_REQUEST_MS);
  let response;
  try {
    response = await fetch(url, { ...options, signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS) });
  } catch {
    throw new Error("The server does not respond. Start `agriseg label` again, and this page will reconnect.");
  } finally {
    clearTimeout(timer);
    if (isSlow) addSlowRequests(-1);
  }
  if (response.ok) return response;
  throw Object.assign(new Error(await readErrorMessage(response)), { status: response.status });
}

async function readErrorMessage(response) {
  if (response.status === HTTP_FORBIDDEN) {
    return "The server now has another dataset or access token. Start it on this dataset, and open the URL it prints.";
  }
  if (response.status !== HTTP_CONFLICT) return response.text();
  await loadDataset();
  return "";
}

export async function fetchJson(path, query, body) {
  return (await sendRequest(path, query, body)).json();
}

// Returns a label map as `runs` of (value, length), with the fields of its metadata header.
export async function fetchLabelMap(path, query) {
  const response = await sendRequest(path, query);
  const metadata = JSON.parse(response.headers.get("Agriseg-Metadata"));
  return { runs: new Uint32Array(await response.arrayBuffer()), ...metadata };
}

export async function fetchImage(frameKey) {
  return createImageBitmap(await (await sendRequest(`frames/${frameKey}/image`)).blob());
}

export function decodeRuns(runs, output) {
  for (let run = 0, offset = 0; run < runs.length; offset += runs[run + 1], run += 2) {
    output.fill(runs[run], offset, offset + runs[run + 1]);
  }
  return output;
}

export async function loadDataset() {
  const description = await fetchJson("dataset", { version: "" });
  if (description.version === dataset.version) return;
  Object.assign(dataset, description).dispatchEvent(new Event("change"));
}

export function getFrameName(frameKey) {
  return dataset.frames.find((frame) => frame.key === frameKey)?.name ?? "";
}
