// The videos and volumes among the images. A sequence is a range of image ids, one for each frame.

import { store } from "../store.js";

let sequencesById;

/** Return {name, firstId, frameCount} of the sequence that image `id` is a frame of, if any. */
export function findSequence(id) {
  sequencesById ??= new Map(
    store.project.sequences.flatMap(([firstId, frameCount]) => {
      const sequence = { name: store.images[firstId].name.replace(/\/\d+$/, ""), firstId, frameCount };
      return Array.from({ length: frameCount }, (_, index) => [firstId + index, sequence]);
    }),
  );
  return sequencesById.get(id);
}

/** Keep only the first of each sequence's frames in `ids`. */
export function collapseSequences(ids) {
  const seen = new Set();
  return ids.filter((id) => {
    const sequence = findSequence(id);
    return !sequence || (!seen.has(sequence) && seen.add(sequence));
  });
}
