// The strip in the footer that shows the state of every frame.

const STATE_COLORS = { u: "#3b4048", s: "#f0b63c", d: "#7ac943" }; // Unlabeled, started and done.
const CANVAS_WIDTH = 2000;

export class ProgressStrip {
  #canvas;
  #frameCount = 0;
  #renderedState = "";

  // `onSelect` receives the index of a clicked frame.
  constructor(canvas, onSelect) {
    this.#canvas = canvas;
    canvas.addEventListener("click", ({ offsetX }) => {
      onSelect(Math.floor((offsetX / canvas.clientWidth) * this.#frameCount));
    });
  }

  render(frameStates, currentIndex) {
    if (this.#renderedState === frameStates + currentIndex) return;
    this.#renderedState = frameStates + currentIndex;
    this.#frameCount = frameStates.length;
    this.#canvas.width = CANVAS_WIDTH; // Also clears the canvas.
    const context = this.#canvas.getContext("2d");
    const cellWidth = CANVAS_WIDTH / frameStates.length;
    const drawCell = (index, color, minWidth) => {
      const width = Math.max(cellWidth > 8 ? cellWidth - 2 : cellWidth, minWidth);
      context.fillStyle = color;
      context.fillRect(Math.min(index * cellWidth, CANVAS_WIDTH - minWidth), 0, width, 1);
    };
    // Where cells overlap, the later state is drawn on top.
    for (const [state, color] of Object.entries(STATE_COLORS)) {
      for (let index = 0; index < frameStates.length; index++) if (frameStates[index] === state) drawCell(index, color, 1);
    }
    drawCell(currentIndex, "#ffffffa0", 4);
  }
}
