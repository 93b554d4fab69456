// An unsaved class list, as edited on the classes page. `ClassListChange` in class_editing.py is its saved form.
//
// A row is { name, role, color, sources }. `sources` names the classes of the base list whose pixels the row takes:
// one for a kept or renamed class, several after a merge, and none for a new class.

export class ClassDraft {
  voided = []; // Base classes whose pixels the user agreed to turn into void.

  // `base` is { classes, model }, with `preset` if it is a preset and not the dataset's current list.
  constructor({ classes, model, preset = null }) {
    Object.assign(this, { baseClasses: classes, model, preset });
    this.rows = classes.map(({ name, role, color }) => ({ name, role, color, sources: [name] }));
  }

  // Returns the number of labeled pixels that `row` takes.
  countPixels(row) {
    const sources = this.baseClasses.filter(({ name }) => row.sources.includes(name));
    return sources.reduce((sum, { pixelCount = 0 }) => sum + pixelCount, 0);
  }

  addRow(name) {
    this.rows.push({ name, role: null, color: null, sources: [] });
  }

  mergeRow(row, target) {
    target.sources.push(...row.sources);
    this.removeRow(row);
  }

  voidRow(row) {
    this.voided.push(...row.sources);
    this.removeRow(row);
  }

  removeRow(row) {
    this.rows = this.rows.filter((other) => other !== row);
  }

  toJSON() {
    const { preset, model, voided } = this;
    return { preset, model, voided, classes: this.rows.map(({ name, role, sources }) => ({ name, role, sources })) };
  }
}
