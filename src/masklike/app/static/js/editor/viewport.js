// Zoom and pan: the transform from image pixels to the stage.

import { byId, setText } from "../dom.js";

const MARGIN = 20;
const MAX_SCALE = 40;
const REDRAW_DEBOUNCE_MS = 120;
const [stage, scene] = ["stage", "scene"].map(byId);
// Cached, because reading it from the DOM would force a layout in the middle of a frame.
let bounds = new DOMRect();

export const viewport = new (class extends EventTarget {
  size = { width: 1, height: 1 };
  scale = 1;
  x = 0;
  y = 0;
  #isFitted = true;
  /** The scale at which the scene was laid out. Until it follows `scale`, the compositor stretches the scene. */
  #sceneScale = 1;
  #redrawTimer;

  get #fitScale() {
    const [width, height] = [bounds.width - 2 * MARGIN, bounds.height - 2 * MARGIN];
    return Math.max(1e-4, Math.min(width / this.size.width, height / this.size.height));
  }

  fit(size = this.size) {
    this.size = size;
    bounds = stage.getBoundingClientRect();
    this.scale = this.#fitScale;
    const [width, height] = [size.width * this.scale, size.height * this.scale];
    this.#setPosition((bounds.width - width) / 2, (bounds.height - height) / 2, true);
    this.#redrawScene();
  }

  /** Zoom about a pointer event, or the center of the stage. */
  zoom(factor, event) {
    const [x, y] = event ? this.#toStage(event) : [bounds.width / 2, bounds.height / 2];
    const scale = Math.min(this.scale * factor, Math.max(MAX_SCALE, this.#fitScale));
    if (scale <= this.#fitScale) return this.fit();
    const ratio = scale / this.scale;
    this.scale = scale;
    this.#setPosition(x - (x - this.x) * ratio, y - (y - this.y) * ratio);
  }

  /** Center a box, and zoom until it fills a quarter of the stage. */
  showBox([left, top, right, bottom]) {
    const scale = Math.min(bounds.width / (right - left), bounds.height / (bottom - top)) / 4;
    if (scale <= this.#fitScale) return this.fit();
    this.scale = Math.min(scale, Math.max(MAX_SCALE / 4, this.#fitScale));
    this.#setPosition(
      (bounds.width - (left + right) * this.scale) / 2,
      (bounds.height - (top + bottom) * this.scale) / 2,
    );
  }

  pan(deltaX, deltaY) {
    this.#setPosition(this.x + deltaX, this.y + deltaY);
  }

  resize() {
    bounds = stage.getBoundingClientRect();
    if (this.#isFitted) this.fit();
  }

  /** Convert a pointer event's position to image pixels. */
  toImage(event) {
    const [x, y] = this.#toStage(event);
    return [(x - this.x) / this.scale, (y - this.y) / this.scale];
  }

  contains([x, y]) {
    return x >= 0 && y >= 0 && x < this.size.width && y < this.size.height;
  }

  /** The visible box if zoomed in, otherwise null. Snapped to a grid, so that a small pan reuses it. */
  get region() {
    const { width, height } = this.size;
    const [visibleWidth, visibleHeight] = [bounds.width / this.scale, bounds.height / this.scale];
    const step = 2 ** Math.ceil(Math.log2(Math.max(visibleWidth, visibleHeight, 64) / 8));
    const [left, top] = [-this.x / this.scale, -this.y / this.scale];
    const roundDown = (edge) => Math.max(0, Math.floor(edge / step) * step);
    const roundUp = (edge, limit) => Math.min(limit, Math.ceil(edge / step) * step);
    const [right, bottom] = [left + visibleWidth, top + visibleHeight];
    const box = [roundDown(left), roundDown(top), roundUp(right, width), roundUp(bottom, height)];
    const isZoomedIn =
      this.scale > 1.5 * this.#fitScale && (box[2] - box[0]) * (box[3] - box[1]) < 0.5 * width * height;
    return isZoomedIn ? box : null;
  }

  #toStage({ clientX, clientY }) {
    return [clientX - bounds.left, clientY - bounds.top];
  }

  #setPosition(x, y, isFitted = false) {
    const [width, height] = [this.size.width * this.scale, this.size.height * this.scale];
    // Keep the image over the center of the stage.
    const clampOffset = (value, center, length) => Math.min(center, Math.max(center - length, value));
    this.x = Math.round(clampOffset(x, bounds.width / 2, width));
    this.y = Math.round(clampOffset(y, bounds.height / 2, height));
    this.#isFitted = isFitted;
    this.#transformScene();
    clearTimeout(this.#redrawTimer);
    if (this.scale !== this.#sceneScale)
      this.#redrawTimer = setTimeout(() => this.#redrawScene(), REDRAW_DEBOUNCE_MS);
    byId("image-transform").setAttribute("transform", `translate(${this.x} ${this.y}) scale(${this.scale})`);
    setText("zoom", `${Math.round(100 * this.scale)}%`);
    this.dispatchEvent(new Event("change"));
  }

  #transformScene() {
    scene.style.transform = `translate(${this.x}px, ${this.y}px) scale(${this.scale / this.#sceneScale})`;
  }

  #redrawScene() {
    const { width, height } = this.size;
    this.#sceneScale = this.scale;
    Object.assign(scene.style, { width: `${width * this.scale}px`, height: `${height * this.scale}px` });
    byId("overlay").setAttribute("viewBox", `0 0 ${width} ${height}`);
    byId("image-layer").classList.toggle("magnified", this.scale >= 8);
    this.#transformScene();
  }
})();

stage.addEventListener(
  "wheel",
  (event) => {
    event.preventDefault();
    const pixels = event.deltaY * (event.deltaMode ? 30 : 1);
    viewport.zoom(Math.exp(-pixels * (event.ctrlKey ? 0.01 : 0.002)), event); // Pinch gestures set ctrlKey.
  },
  { passive: false },
);
new ResizeObserver(() => viewport.resize()).observe(stage);
