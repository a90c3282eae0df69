// One image's instances, with undo history. Edits run in order, and the server receives the latest state.

import { coalesceCalls, ignoreError, requestJson } from "../api.js";
import { isUserAnnotated } from "../image-status.js";
import { mergeImageStatus, pollStatus, store } from "../store.js";
import { showError } from "../toast.js";
import { reuseInstances, toPayload } from "./instances.js";

const MAX_UNDO_STEPS = 200;
const RETRY_INTERVAL_MS = 2000;

export class ImageAnnotation extends EventTarget {
  status = null;
  size = null;
  selectedKey = null;
  /** The key that the user last selected. An edit also selects its result, but that is no choice of target. */
  chosenKey = null;
  /** The rectangle that the user is labeling, and the one that the stored example is cropped to. */
  region = null;
  exampleRegion = null;
  undoStack = [];
  redoStack = [];
  /** "", "saving", "saved" or "failed". */
  saveState = "";
  pendingCount = 0;
  /**
   * The current state, which the two stacks also hold. `isPrediction` means that the user has no annotation.
   * `review` has the request fields that restore the review state and the example after a Reset.
   */
  #snapshot = { instances: [], isPrediction: true };
  /** The last predicted instances. Those that the user deletes become negative examples. */
  #predicted = [];
  #queue = Promise.resolve();
  #activeSave = null;
  #retryTimer;
  /** Counts loads, so that an operation can detect that a refused save replaced its input. */
  #loadCount = 0;

  constructor(id) {
    super();
    this.id = id;
  }

  get instances() {
    return this.#snapshot.instances;
  }

  get selectedInstance() {
    return this.instances.find(({ key }) => key === this.selectedKey);
  }

  get isCorrected() {
    return !this.#snapshot.isPrediction && (this.undoStack.length > 0 || this.status.state === "draft");
  }

  get isBusy() {
    return this.pendingCount > 0 || this.saveState === "saving";
  }

  get hasUnsavedChanges() {
    return this.isBusy || this.saveState === "failed";
  }

  get isRegionPending() {
    return Boolean(this.region) && String(this.region) !== String(this.exampleRegion);
  }

  request(method, route, body) {
    return requestJson(method, `images/${this.id}/${route}`, body);
  }

  selectInstance(key) {
    this.selectedKey = this.chosenKey = key;
    this.#emitChange();
  }

  setRegion(region) {
    this.region = region;
    this.#emitChange();
  }

  /** Load a newer prediction or another tab's edit. Rejects if the image cannot be read. */
  sync() {
    return this.#enqueue(async () => {
      const isOutdated = !this.status || store.images[this.id].revision > this.status.revision;
      if (isOutdated && this.saveState !== "failed" && this.saveState !== "saving") await this.#loadResult();
    });
  }

  /** Apply one undoable edit. `computeInstances` returns the new instances, or nothing to cancel. */
  edit(computeInstances) {
    return this.#runOperation(async () => {
      const loadCount = this.#loadCount;
      const instances = await computeInstances();
      if (!instances || loadCount !== this.#loadCount) return;
      this.undoStack = [...this.undoStack.slice(1 - MAX_UNDO_STEPS), this.#snapshot];
      this.redoStack = [];
      this.#snapshot = { instances, review: this.#snapshot.review };
      this.#startSave(); // Not awaited: with thousands of instances, saving takes longer than an edit.
    });
  }

  undo() {
    return this.#runOperation(() => this.#restoreSnapshot(this.undoStack, this.redoStack));
  }

  redo() {
    return this.#runOperation(() => this.#restoreSnapshot(this.redoStack, this.undoStack));
  }

  /** Delete the user's annotation and example, so that the image is predicted again. */
  discard() {
    return this.#runOperation(async () => {
      await this.#restoreSnapshot([{ instances: [], isPrediction: true }], this.undoStack);
      this.redoStack = [];
    });
  }

  /**
   * Store the review state, and return whether that succeeded. `shouldLearn` runs after queued edits.
   * The history starts again here, so that Undo cannot take a review or an example back.
   */
  commit({ accept, empty = false, shouldLearn }) {
    return this.#runOperation(async () => {
      await this.#waitForSave();
      const instances = empty ? [] : this.instances;
      if (!empty && !instances.length && this.status.state === "pending")
        throw new Error("Nothing is marked or predicted yet. If the image is empty, choose Nothing here.");
      const classByKey = new Map(instances.map(({ key, class_name }) => [key, class_name]));
      const rejected = this.#predicted.filter(({ key, class_name }) => classByKey.get(key) !== class_name);
      const as_example = shouldLearn(instances);
      const review = { accept, as_example, rejected: rejected.map(toPayload), example_region: this.region };
      try {
        this.#setStatus(await this.#putResult({ instances, review }));
      } catch (error) {
        if (error.status === 409) await this.#loadResult();
        throw error;
      }
      this.undoStack = instances.length < this.instances.length ? [{ instances: this.instances }] : [];
      [this.#snapshot, this.#predicted, this.redoStack] = [{ instances }, [], []];
      if (as_example) this.exampleRegion = this.region;
      this.saveState = "saved";
    });
  }

  /** Wait for queued edits and their save, and return whether everything is saved. */
  async flush() {
    await this.#runOperation(async () =>
      this.saveState === "failed" ? this.#startSave() : this.#activeSave,
    );
    return this.saveState !== "failed";
  }

  /** Run a request that changes the stored result, between edits, and then load that result. */
  updateOnServer(send) {
    return this.#runOperation(async () => {
      await this.#waitForSave();
      await send();
      await this.#loadResult();
      pollStatus();
    });
  }

  /** Follow a class that was renamed, merged or (if `newName` is null) removed, in the history too. */
  renameClass(oldName, newName) {
    const rename = (instances) =>
      instances.flatMap((instance) => {
        if (instance.class_name !== oldName) return instance;
        return newName === null ? [] : { ...instance, class_name: newName };
      });
    for (const snapshot of new Set([this.#snapshot, ...this.undoStack, ...this.redoStack])) {
      snapshot.instances = rename(snapshot.instances);
      snapshot.review &&= { ...snapshot.review, rejected: rename(snapshot.review.rejected) };
    }
    this.#predicted = rename(this.#predicted);
    this.#emitChange();
  }

  /** Make the last snapshot of `source` the current one, and push the previous one on `destination`. */
  async #restoreSnapshot(source, destination) {
    if (!source.length) return;
    const previous = { ...this.#snapshot };
    if (source.at(-1).isPrediction) {
      await this.#waitForSave();
      previous.review ??= await this.#fetchReview();
    }
    destination.push(previous);
    this.#snapshot = source.pop();
    const save = this.#startSave();
    if (this.#snapshot.isPrediction || this.#snapshot.review) await save; // A later edit must not replace it.
  }

  async #waitForSave() {
    const loadCount = this.#loadCount;
    await this.#activeSave;
    if (loadCount !== this.#loadCount) throw new Error("The image was reloaded. Check it, and try again.");
  }

  async #fetchReview() {
    const { status, example } = await this.request("GET", "result");
    const [accept, as_example] = [status.state === "reviewed", Boolean(example)];
    return { accept, as_example, rejected: example?.rejected ?? [], example_region: example?.region };
  }

  async #loadResult() {
    const { status, size_hw, instances, example } = await this.request("GET", "result");
    if (status.version !== this.status?.version)
      [this.undoStack, this.redoStack, this.saveState] = [[], [], ""];
    this.#loadCount += 1;
    const isPrediction = !isUserAnnotated(status) && !status.error;
    this.size = { width: size_hw[1], height: size_hw[0] };
    this.#snapshot = { instances: reuseInstances(this.instances, instances), isPrediction };
    if (isPrediction) this.#predicted = this.instances;
    if (!this.isRegionPending) this.region = example?.region ?? null;
    this.exampleRegion = example?.region ?? null;
    this.status = status;
    mergeImageStatus(status);
  }

  #putResult({ instances, review }) {
    const body = { version: this.status.version, instances: instances.map(toPayload), ...review };
    return this.request("PUT", "result", body);
  }

  #setStatus(status) {
    this.status = status;
    mergeImageStatus(status);
    pollStatus();
  }

  #startSave() {
    const isRetry = this.saveState === "failed";
    this.saveState = "saving";
    this.#emitChange();
    this.#activeSave = this.#saveSnapshot(isRetry);
    return this.#activeSave;
  }

  #saveSnapshot = coalesceCalls(async (isRetry) => {
    const snapshot = this.#snapshot;
    clearTimeout(this.#retryTimer);
    try {
      const deleteResult = () => this.request("DELETE", `result?version=${this.status.version}`);
      this.#setStatus(await (snapshot.isPrediction ? deleteResult() : this.#putResult(snapshot)));
      if (snapshot.isPrediction) this.region = this.exampleRegion = null;
      if (snapshot.review) this.region = this.exampleRegion = snapshot.review.example_region ?? null;
      if (snapshot === this.#snapshot) this.saveState = "saved";
      if (snapshot.review === this.#snapshot.review) this.#snapshot.review = undefined;
      snapshot.review = undefined;
      const isPredictionQueued = this.status.state === "pending" && store.status.config_hash;
      if (this.#snapshot === snapshot && snapshot.isPrediction && !isPredictionQueued)
        await this.#loadResult();
    } catch (error) {
      if (!isRetry || error.status === 409) showError(error);
      await this.#recoverFromFailedSave(error);
    }
    this.#emitChange();
    this.sync().catch(ignoreError);
  });

  /** Show the stored result if the server refuses this one. Otherwise keep it and retry. */
  async #recoverFromFailedSave({ status }) {
    const isRefused = status >= 400 && status < 500;
    if (isRefused && (await this.#loadResult().then(() => true, ignoreError))) {
      this.saveState = "";
      return;
    }
    this.saveState = "failed";
    this.#retryTimer = setTimeout(() => this.flush(), RETRY_INTERVAL_MS);
  }

  #runOperation(operation) {
    this.pendingCount += 1;
    this.#emitChange();
    const runAndCount = () => operation().finally(() => this.pendingCount--);
    return this.#enqueue(runAndCount).then(() => true, showError);
  }

  #enqueue(operation) {
    const promise = this.#queue.then(operation).finally(() => this.#emitChange());
    this.#queue = promise.catch(() => {}); // The caller handles the error, and later operations still run.
    return promise;
  }

  #emitChange() {
    this.dispatchEvent(new Event("change"));
  }
}
