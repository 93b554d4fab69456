// Mouse and pen input on the stage: painting, picking a class, panning and zooming.

// `tools` has `activeTool`, `value`, `brushSize`, `isSpaceHeld`, selectValue(value) and showHoveredClass(event).
export function bindPointerInput(editor, tools, brushCursor) {
  const { view } = editor;
  const { stage } = view;
  let lastPoint = null; // In stage coordinates while panning, and in frame coordinates while painting.
  let isPanning = false;
  let deferredStroke = null; // A stroke that began before the frame's superpixels were loaded.

  function paintTo(point) {
    const { layer } = editor;
    const { activeTool, brushSize, value } = tools;
    if (activeTool === "brush") view.invalidate(layer.paintLine(lastPoint, point, brushSize, value));
    if (activeTool === "regions" && layer.regions) view.invalidate(layer.paintRegions(lastPoint, point, value));
    lastPoint = point;
  }

  function updateHover(event) {
    const { layer } = editor;
    const pixel = layer ? layer.getPixelIndex(view.getFramePoint(event)) : -1;
    if (layer?.regions) view.highlightRegion(pixel < 0 || isPanning ? -1 : layer.regions[pixel]);
    tools.showHoveredClass(event);
    const [x, y] = view.getStagePoint(event);
    brushCursor.hidden = tools.activeTool !== "brush";
    brushCursor.style.width = brushCursor.style.height = `${tools.brushSize * view.scale}px`;
    brushCursor.style.transform = `translate(${x}px, ${y}px) translate(-50%, -50%)`;
  }

  stage.addEventListener("pointerdown", (event) => {
    const { layer } = editor;
    if (!layer || !event.isPrimary) return;
    editor.commitStroke();
    stage.setPointerCapture(event.pointerId);
    isPanning = event.button !== 0 || tools.isSpaceHeld;
    lastPoint = isPanning ? view.getStagePoint(event) : view.getFramePoint(event);
    if (isPanning) return;
    const pixel = layer.getPixelIndex(lastPoint);
    if (event.altKey) {
      if (pixel >= 0) tools.selectValue(layer.getDisplayedValue(pixel, view.showsProposals));
      return;
    }
    if (!editor.canEdit) return;
    if (tools.activeTool === "regions" && !layer.regions) {
      deferredStroke = { layer, path: [lastPoint], value: tools.value };
      return;
    }
    layer.beginStroke();
    if (tools.activeTool === "fill" && pixel >= 0) {
      view.invalidate(layer.floodFill(pixel, tools.value, view.showsProposals));
    }
    paintTo(lastPoint);
  });

  stage.addEventListener("pointermove", (event) => {
    if (!event.isPrimary) return;
    if (isPanning) {
      const point = view.getStagePoint(event);
      view.panBy(point[0] - lastPoint[0], point[1] - lastPoint[1]);
      lastPoint = point;
    } else if (deferredStroke) {
      deferredStroke.path.push(view.getFramePoint(event));
    } else if (editor.layer?.isPainting) {
      for (const move of [...(event.getCoalescedEvents?.() ?? []), event]) paintTo(view.getFramePoint(move));
    }
    updateHover(event);
  });

  for (const type of ["pointerup", "pointercancel"]) {
    stage.addEventListener(type, () => {
      if (deferredStroke) editor.deferRegionStroke(deferredStroke);
      [isPanning, deferredStroke] = [false, null];
      editor.commitStroke();
    });
  }

  stage.addEventListener("pointerleave", () => {
    brushCursor.hidden = true;
    if (editor.layer) view.highlightRegion(-1);
    tools.showHoveredClass(null);
  });

  stage.addEventListener(
    "wheel",
    (event) => {
      event.preventDefault();
      const deltaPixels = event.deltaY * (event.deltaMode ? 30 : 1);
      // A touchpad pinch arrives as wheel events with Ctrl set and much smaller deltas.
      const zoomRate = event.ctrlKey && Math.abs(deltaPixels) < 50 ? 0.01 : 0.002;
      view.zoomBy(Math.exp(-zoomRate * deltaPixels), view.getStagePoint(event));
      updateHover(event);
    },
    { passive: false },
  );
  stage.addEventListener("contextmenu", (event) => event.preventDefault());
  addEventListener("pagehide", () => editor.commitStroke());
}
