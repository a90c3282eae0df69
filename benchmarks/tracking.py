"""Tracking accuracy and speed beside transformers' SAM 2.1 video model, in one run.

    python benchmarks/tracking.py videos DIRECTORY    # DIRECTORY/<clip>/{frames,labels}/*, as in DAVIS
    python benchmarks/tracking.py volumes DIRECTORY   # DIRECTORY/<set>/{images,labels}/*.nii.gz

Prints J from the first frame, or the 3D Dice from evenly spaced slices, and the CPU seconds per frame.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image

from masklike import Segmenter
from masklike.io.sequences import list_frame_files, open_sequence
from masklike.io.volumes.labels import read_label_volume
from masklike.models.checkpoints import CHECKPOINTS, FAMILIES, fetch_checkpoint
from masklike.models.graphs.loading import Normalize, load_pretrained
from masklike.ops.maps import resize_array, resize_bilinear

PEER_SIDE = 512


class Peer:
    """transformers' `Sam2VideoModel` with mask prompts, in bfloat16 where masklike uses it."""

    def __init__(self, precision):
        directory, self.dtype = fetch_checkpoint(CHECKPOINTS["sam2.1-tiny"]), getattr(torch, precision)
        config = transformers.Sam2VideoConfig.from_pretrained(directory)
        config.image_size = config.prompt_encoder_config.image_size = PEER_SIDE
        config.vision_config.backbone_feature_sizes = [[PEER_SIDE // stride] * 2 for stride in (4, 8, 16)]
        config.memory_attention_rope_feat_sizes = [PEER_SIDE // 16] * 2
        self.model = load_pretrained(transformers.Sam2VideoModel, directory, config=config).to(self.dtype)

    def __call__(self, frames, keyframes):
        square, model = (PEER_SIDE, PEER_SIDE), self.model
        pixels = torch.tensor(np.stack([resize_array(frame.pixels, square) for frame in frames]))
        video = Normalize(FAMILIES["sam2"])(pixels).to(self.dtype)
        session = transformers.Sam2VideoInferenceSession(video, *frames.size_hw, dtype=self.dtype)
        track_ids = np.unique([0, *np.unique(list(keyframes.values()))])
        labels = np.zeros((len(frames), *frames.size_hw), int)
        for index, values in keyframes.items():
            for track_id in track_ids[1:].tolist():
                mask = resize_bilinear(torch.tensor(values == track_id), square) > 0.5
                session.add_mask_inputs(session.obj_id_to_idx(track_id), index, mask.float()[None, None])
            session.obj_with_new_inputs = track_ids[1:].tolist()
            model(session, frame_idx=index)
        for reverse in (False, True):
            for output in model.propagate_in_video_iterator(session, min(keyframes), reverse=reverse):
                highest, rows = resize_bilinear(output.pred_masks[:, 0], frames.size_hw).max(dim=0)
                labels[output.frame_idx] = track_ids[((rows + 1) * (highest > 0)).numpy()]
        for index, values in keyframes.items():
            labels[index] = values
        return labels


def track_with_masklike(segmenter, frames, keyframes):
    labels = np.zeros((len(frames), *frames.size_hw), int)
    for plane, result in zip(labels, segmenter.track_objects(frames, keyframes), strict=True):
        for instance in result.instances:
            plane[instance.window][instance.crop] = instance.track_id
    return labels


def compute_iou(actual, expected):
    union = (actual | expected).sum()
    return (actual & expected).sum() / union if union else 1.0


def iterate_videos(directory, arguments):
    """Yield a clip's frames, its keyframes and a function from predicted labels to scores."""
    paths = list_frame_files(directory / "frames")[: arguments.frames]
    expected = [np.array(Image.open(directory / "labels" / f"{path.stem}.png")) for path in paths]

    def compute_scores(actual):
        pairs = list(zip(actual, expected, strict=True))[1:]
        return [compute_iou(a == value, b == value) for value in np.unique(expected[0])[1:] for a, b in pairs]

    yield open_sequence(paths), {0: expected[0]}, compute_scores


def iterate_volumes(directory, arguments):
    """Yield the same for each volume of a set. Slices are in display orientation."""
    for path in sorted((directory / "images").glob("*.nii.gz")):
        frames = open_sequence(path)
        labels = read_label_volume(directory / "labels" / path.name, frames.volume)
        slices = frames.volume.get_slices()
        expected = np.stack([slices.select(labels, index) for index in range(len(frames))]).astype(int)
        occupied = np.flatnonzero(expected.any(axis=(1, 2)))
        indices = occupied[
            ((np.arange(arguments.slices) + 0.5) / arguments.slices * len(occupied)).astype(int)
        ]

        def compute_scores(actual, expected=expected, indices=indices):
            ious = [
                compute_iou(actual == value, expected == value) for value in np.unique(expected[indices])[1:]
            ]
            return [2 * iou / (1 + iou) for iou in ious]

        yield frames, {int(index): expected[index] for index in indices}, compute_scores


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("task", choices=["videos", "volumes"])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--preset", default="balanced")
    parser.add_argument("--slices", type=int, default=1, help="labeled slices of each volume")
    parser.add_argument("--frames", type=int, help="use only this many frames of each clip")
    parser.add_argument("--only", nargs="+", help="names of clips or sets")
    parser.add_argument("--no-peer", action="store_true")
    arguments = parser.parse_args()
    segmenter = Segmenter(arguments.preset, device="cpu")
    trackers = {"masklike": lambda *inputs: track_with_masklike(segmenter, *inputs)}
    if not arguments.no_peer:
        trackers["peer"] = Peer(segmenter.describe()["precision"])
    for tracker in trackers.values():  # Load the networks.
        tracker(open_sequence(np.zeros((2, 64, 64), np.uint8)), {0: np.tri(64, dtype=int)})
    rows = {name: [] for name in trackers}
    for directory in sorted(arguments.directory.iterdir()):
        if arguments.only and directory.name not in arguments.only:
            continue
        cases = list(
            (iterate_videos if arguments.task == "videos" else iterate_volumes)(directory, arguments)
        )
        for name, tracker in trackers.items() if cases else ():
            start_time = time.process_time()
            outputs = [tracker(frames, keyframes) for frames, keyframes, _ in cases]
            seconds = (time.process_time() - start_time) / sum(map(len, outputs))
            score = np.mean([x for case, labels in zip(cases, outputs, strict=True) for x in case[2](labels)])
            rows[name].append((score, seconds))
            print(f"{directory.name:20}{name:10}score {score:.3f}  {seconds:.2f} s per frame", flush=True)
    for name, (score, seconds) in ((name, np.mean(values, axis=0)) for name, values in rows.items()):
        print(f"{'mean':20}{name:10}score {score:.3f}  {seconds:.2f} s per frame")


if __name__ == "__main__":
    main()
