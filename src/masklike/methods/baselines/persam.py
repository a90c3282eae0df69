"""PerSAM and PerSAM-F (Zhang et al., 2024): SAM's own embedding finds the object, and SAM refines it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from masklike.methods.base import Method, Prediction, Reference, ScoreMaps, State, get_max_similarity
from masklike.methods.encoded_image import EncodedImage, SamPredictor
from masklike.models.protocols import Prompts
from masklike.ops.features import l2_normalize
from masklike.ops.maps import (
    compute_bounding_boxes,
    compute_coverage,
    normalize_xy,
    resize_bilinear,
    resize_nearest,
    standardize_values,
    unravel_xy,
)

FIT_STEPS = 1000


@dataclass(frozen=True, kw_only=True)
class PerSam(Method[ScoreMaps]):
    """One positive and one negative point, a guided decoder pass, and two passes of refinement."""

    cell_cut: float = 0.485  # How much of a cell the mask must cover. PerSeg's scores used 0.966.

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_range("cell_cut", 0, 1)

    def fit(self, references: Sequence[Reference]) -> State:
        cells = self._gather_foreground_embeddings(references)  # (n, C)
        return {"kept": self.draw_channel_mask(references, cells.shape[-1]), "target": cells.mean(dim=0)}

    def score_image(self, image: EncodedImage, state: State) -> ScoreMaps:
        sam = image.native_sam
        grid, target = (
            l2_normalize(self.drop_channels(x, state["kept"])) for x in (sam.embedding.grid, state["target"])
        )
        similarity = sam.resize_to_image(resize_bilinear(grid @ target, (sam.mask_side,) * 2), image.map_hw)
        return ScoreMaps(get_max_similarity(similarity), similarity, similarity)

    def predict_masks(self, image: EncodedImage, scores: ScoreMaps, state: State) -> Prediction:
        sam, similarity = image.native_sam, scores.similarity  # (H, W)
        extremes = torch.stack([similarity.argmax(), similarity.argmin()])
        points = normalize_xy(unravel_xy(extremes, similarity.shape[1]), similarity.shape)  # (2, 2)
        prompts = Prompts(points=points[None], positive=torch.tensor([[True, False]]))
        # As published, the map is stretched over the whole grid even where that grid is padding.
        guidance = resize_bilinear(standardize_values(similarity), (sam.embedding.grid_side,) * 2).sigmoid()
        first = sam.decode(
            replace(prompts, attention_bias=guidance, target_vector=state["target"])
        ).best_logits[0]
        second = refine_mask(image, prompts, first, with_box=False)
        third = refine_mask(image, prompts, second, with_box=True)
        stages = {
            "similarity": similarity,
            "points": points[:1],
            "first pass": sam.resize_to_image(first, image.map_hw),
        }
        return Prediction(sam.resize_to_image(third, image.map_hw), scores.presence, stages)

    def _gather_foreground_embeddings(self, references: Sequence[Reference]) -> Tensor:
        """Return (n, C) cells of SAM's embedding under the masks, at least one per reference."""
        cells = []
        for reference in references:
            sam = reference.image.native_sam
            coverage_map = sam.resize_to_square(reference.mask, sam.embedding.grid_side, 0.0)
            is_foreground = (coverage_map > self.cell_cut).flatten()
            if not is_foreground.any():  # Bilinear sampling can miss a small mask; area averaging cannot.
                side = sam.input_side
                area_coverage = sam.resize_to_square(
                    compute_coverage(reference.mask, sam.content_hw), side, 0.0
                )
                is_foreground[compute_coverage(area_coverage, coverage_map.shape).argmax()] = True
            cells.append(sam.embedding.grid.flatten(0, 1)[is_foreground])
        return torch.cat(cells)


@dataclass(frozen=True, kw_only=True)
class PerSamF(PerSam):
    """One point, and a blend of SAM's three scales whose two weights are fitted to the references."""

    def fit(self, references: Sequence[Reference]) -> State:
        cells = self._gather_foreground_embeddings(references)
        state = {
            "kept": self.draw_channel_mask(references, cells.shape[-1]),
            "target": (cells.mean(0) + cells.amax(0)) / 2,
        }
        samples = []
        for reference in references:
            sam = reference.image.native_sam
            _, scales = decode_three_scales(sam, self.score_image(reference.image, state).similarity)
            # The loss is summed on the logits' own grid, each sample standing for the pixels around it.
            size_hw = reference.image.get_scaled_size(sam.mask_side)
            truth = resize_nearest(reference.mask, size_hw).flatten()
            samples.append(
                (sam.resize_to_image(scales, size_hw).flatten(1), truth, reference.mask.numel() / len(truth))
            )
        return {**state, "blend": fit_scale_weights(samples)}

    def predict_masks(self, image: EncodedImage, scores: ScoreMaps, state: State) -> Prediction:
        sam, similarity = image.native_sam, scores.similarity
        prompts, scales = decode_three_scales(sam, similarity)
        first = torch.tensordot(state["blend"], scales, dims=1)  # (m, m)
        second = refine_mask(image, prompts, first, with_box=True)
        third = refine_mask(image, prompts, second, with_box=True)
        stages = {
            "similarity": similarity,
            "points": prompts.points[0],
            "blend": sam.resize_to_image(first, image.map_hw),
        }
        return Prediction(sam.resize_to_image(third, image.map_hw), scores.presence, stages)


def decode_three_scales(sam: SamPredictor, similarity: Tensor) -> tuple[Prompts, Tensor]:
    """Prompt SAM at the maximum of the (H, W) map. Return the prompt and the (3, m, m) triple output."""
    point = normalize_xy(unravel_xy(similarity.argmax(), similarity.shape[1]), similarity.shape)
    prompts = Prompts(points=point[None, None])
    return prompts, sam.decode(prompts, "triple").logits[0]


def refine_mask(image: EncodedImage, prompts: Prompts, logits: Tensor, *, with_box: bool) -> Tensor:
    """Decode again with the last (m, m) logits, and optionally their box; keep the best of three."""
    sam, box = image.native_sam, None
    if with_box and (mask := sam.resize_to_image(logits, image.map_hw) > 0).any():
        box = normalize_xy(compute_bounding_boxes(mask), image.map_hw)[None]
    return sam.decode(replace(prompts, prior=logits, boxes=box), "triple").best_logits[0]


def fit_scale_weights(samples: Sequence[tuple[Tensor, Tensor, float]]) -> Tensor:
    """Fit (3,) weights that sum to 1, by Dice and focal loss.

    Args:
        samples: For each reference: logits (3, n), truth (n,) bool, and the pixels per sample.
    """
    with torch.inference_mode(False), torch.enable_grad():
        prepared = [
            (
                scales[0].clone(),
                scales[1:] - scales[0],
                truth.float(),
                2.0 * truth - 1,
                0.75 - 0.5 * truth,
                area,
            )
            for scales, truth, area in samples
        ]
        free_weights = torch.full((2,), 1 / 3, requires_grad=True)
        optimizer = torch.optim.AdamW([free_weights], lr=1e-3, eps=1e-4)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, FIT_STEPS)
        for _ in range(FIT_STEPS):
            optimizer.zero_grad()
            for first, differences, truth, sign, weight, area in prepared:
                logits = first + free_weights @ differences
                probability = logits.sigmoid()
                dice = 1 - (2 * area * (probability @ truth) + 1) / (
                    area * (probability.sum() + truth.sum()) + 1
                )
                focal = -(weight * (probability - truth).square() * F.logsigmoid(sign * logits)).mean()
                ((dice + focal) / len(prepared)).backward()
            optimizer.step()
            schedule.step()
    return torch.cat([1 - free_weights.sum(dim=0, keepdim=True), free_weights]).detach()
