// Keyboard shortcuts. A shortcut is a lower-case key name, prefixed by "^" for Ctrl or Command and "⇧" for Shift.

const TEXT_INPUT_SELECTOR = "input:not([type=range], [type=checkbox]), select";

// Binds the keys of `classList`, `shortcuts`, which ignore auto-repeat, and `repeatingShortcuts`, which do not.
export function bindShortcuts(classList, shortcuts, repeatingShortcuts = {}) {
  addEventListener("keydown", (event) => {
    if (event.target.matches(TEXT_INPUT_SELECTOR)) {
      if (event.key === "Escape") event.target.blur();
      return;
    }
    // A control that was focused with Tab keeps its standard keys.
    if (event.target !== document.body && /^(Enter| |Arrow.*|Home)$/.test(event.key)) return;
    if (event.altKey && event.key.length > 1) return;
    for (const name of getShortcutNames(event)) {
      const handler = classList.getKeyHandler(name) ?? shortcuts[name] ?? repeatingShortcuts[name];
      if (!handler) continue;
      event.preventDefault();
      if (!event.repeat || name in repeatingShortcuts) handler();
      return;
    }
  });
  // A clicked control loses the focus, so that Enter and the arrow keys remain shortcuts.
  addEventListener("click", (event) => {
    if (!event.detail) return;
    setTimeout(() => document.activeElement.matches(TEXT_INPUT_SELECTOR) || document.activeElement.blur());
  });
}

// Returns the shortcuts that `event` may stand for, most specific first.
function getShortcutNames(event) {
  // Digits are matched by physical key: some layouts need Shift for a digit, and others AltGr and a digit for "[".
  const character = event.key.toLowerCase();
  const digit = /^[[\]]$/.test(character) ? undefined : event.code.match(/^Digit(.)$/)?.[1];
  const key = digit ?? character;
  const modifier = event.metaKey || (event.ctrlKey && !event.altKey) ? "^" : "";
  return event.shiftKey ? [`${modifier}⇧${key}`, modifier + key] : [modifier + key];
}
