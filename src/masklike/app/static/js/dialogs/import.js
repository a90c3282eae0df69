// The dialog that imports existing annotations as examples.

import { requestJson } from "../api.js";
import { byId } from "../dom.js";
import { pollStatus } from "../store.js";
import { runWithResult } from "./result.js";

const MAX_UPLOAD_MB = 45; // Stays below the server's request limit after Base64 encoding.
const LABEL_FILE_PATTERN = /\.(json|xml|txt|ya?ml|names)$|SegmentationClass\/.*\.png$/i;
/** These mark masklike's own output directories and exports, which the server then skips. */
const MARKER_FILE_PATTERN = /(^|\/)(masklike-state\/run\.json|\.masklike-export)$/;
const buttons = ["import-files", "import-directory", "import-local"].map(byId);

function readAsBase64(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result.split(",")[1] ?? "");
    reader.onerror = () => reject(new Error(`Cannot read ${file.name}. Choose it again.`));
    reader.readAsDataURL(file);
  });
}

async function encodeLabelFiles(selectedFiles) {
  const getRelativePath = (file) => file.webkitRelativePath || file.name;
  const labelFiles = selectedFiles.filter((file) =>
    [LABEL_FILE_PATTERN, MARKER_FILE_PATTERN].some((pattern) => pattern.test(getRelativePath(file))),
  );
  if (!labelFiles.length)
    throw new Error("That holds no JSON, XML, text or VOC label files. Unzip the export first.");
  if (labelFiles.reduce((total, file) => total + file.size, 0) > MAX_UPLOAD_MB * 2 ** 20) {
    throw new Error(
      `That is over ${MAX_UPLOAD_MB} MB of labels. Start masklike app with --annotations PATH instead.`,
    );
  }
  const files = {};
  for (const file of labelFiles) files[getRelativePath(file)] = await readAsBase64(file);
  return files;
}

function importFiles(getFiles) {
  runWithResult(byId("import-result"), buttons, "Importing…", async () => {
    const request = requestJson("POST", "annotations", { files: await getFiles() });
    const { imported_count, message } = await request.finally(pollStatus);
    return [imported_count ? `${message} They come first in the review, for you to confirm.` : message];
  });
}

["import-file-input", "import-directory-input"].map(byId).forEach((input, index) => {
  buttons[index].addEventListener("click", () => input.click());
  input.addEventListener("change", () => {
    const selectedFiles = [...input.files];
    input.value = "";
    importFiles(() => encodeLabelFiles(selectedFiles));
  });
});
byId("import-local").addEventListener("click", () => importFiles(() => ({})));
byId("import").addEventListener("click", () => {
  byId("import-dialog").showModal();
  buttons[0].focus();
});
