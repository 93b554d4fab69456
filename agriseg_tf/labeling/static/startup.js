// The steps that every page runs before it builds its controls.

import { dataset, loadDataset, sleep } from "./api.js";
import { getElement, setTexts } from "./dom.js";

const RETRY_MS = 1000;

// Calls `load` until it succeeds, and shows each failure, such as an invalid classes.csv, in the meantime.
export async function retryUntilLoaded(load) {
  for (;;) {
    try {
      const result = await load();
      getElement("error").hidden = true;
      return result;
    } catch (error) {
      setTexts({ "error-text": error.message });
      getElement("error").hidden = !error.message;
      await sleep(RETRY_MS);
    }
  }
}

// Loads `dataset`. If it has no class list and `requiresClasses` is set, redirects to the class editor.
export async function initializePage({ requiresClasses = true } = {}) {
  // token_redirect.js reads this key.
  localStorage.setItem("address", new URL(".", location).pathname);
  await retryUntilLoaded(loadDataset);
  document.title = `${dataset.name} – agriseg label`;
  if (dataset.bandView) {
    const caption = Object.assign(document.createElement("p"), { id: "band-view", textContent: dataset.bandView });
    document.querySelector("header").append(caption);
  }
  if (!requiresClasses || dataset.classes.length) return;
  const page = location.pathname.split("/").at(-1);
  location.replace(`classes.html?${new URLSearchParams({ next: page })}${location.hash}`);
  await new Promise(() => {}); // Suspends the calling module until the browser navigates.
}
