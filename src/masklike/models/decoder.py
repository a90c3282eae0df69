"""The promptable mask decoder. SAM's numeric point labels appear only here."""

from dataclasses import dataclass

import torch
from torch import Tensor

from masklike.core.cancellation import raise_if_cancelled
from masklike.models.network import PretrainedNetwork
from masklike.models.protocols import MaskOutputs, Masks, Prompts

PADDING_LABEL, BOX_CORNER_LABELS = -1, (2, 3)
# Prompts times embedding cells in one forward pass: what fits in a CPU's cache, or in about 1 GB on a GPU.
MAX_CELLS_PER_PASS = {"cpu": 2**13, "mps": 2**16, "cuda": 2**18}


class MaskDecoder(PretrainedNetwork):
    """SAM, SAM 2 or SAM 3. Implements `protocols.Decoder`."""

    image_graph_builder = "sam_image:build_image_graph"

    @property
    def pads_input(self) -> bool:
        return self.checkpoint.family == "sam"

    def embed(self, pixels: Tensor) -> SamEmbedding:
        grid, *high_resolution = self.run_on_image(pixels)
        return SamEmbedding(self, grid.float(), tuple(level[None].float() for level in high_resolution))


@dataclass(frozen=True, eq=False)
class SamEmbedding:
    """Implements `protocols.Embedding`."""

    decoder: MaskDecoder
    grid: Tensor  # (g, g, C)
    high_resolution: tuple[Tensor, ...]  # The skip connections of SAM 2 and SAM 3.

    @property
    def grid_side(self) -> int:
        return len(self.grid)

    def decode(self, prompts: Prompts, outputs: MaskOutputs = "single") -> Masks:
        raise_if_cancelled()
        decoder, mask_side = self.decoder, 4 * self.grid_side
        prior = torch.zeros(mask_side, mask_side) if prompts.prior is None else prompts.prior
        tokens, dense = decoder.load_graph("sam_masks:build_prompt_graph")(
            *self._encode_points(prompts), prior[None, None], torch.tensor([float(prompts.prior is not None)])
        )
        shared_inputs = [self.grid.flatten(0, 1) + dense]
        if prompts.attention_bias is not None and prompts.target_vector is not None:
            shared_inputs += [prompts.attention_bias.flatten(), prompts.target_vector]
        network = decoder.load_graph("sam_masks:build_mask_graph", guided=len(shared_inputs) > 1)
        chunks = [
            self._select_outputs(Masks(*network(chunk, *shared_inputs, *self.high_resolution)), outputs)
            for chunk in tokens.split(max(1, MAX_CELLS_PER_PASS[decoder.device.type] // self.grid_side**2))
        ]
        return Masks(
            torch.cat([chunk.logits for chunk in chunks]).float(),
            torch.cat([chunk.predicted_iou for chunk in chunks]).float(),
        )

    def _encode_points(self, prompts: Prompts) -> tuple[Tensor, Tensor]:
        """Return (B, P, 2) points and (B, P) labels, including box corners and SAM's padding point."""
        points, count = prompts.points.float(), len(prompts.points)
        labels = torch.ones(points.shape[:2]) if prompts.positive is None else prompts.positive.float()
        if prompts.boxes is not None:
            points = torch.cat([points, prompts.boxes.float().view(count, 2, 2)], dim=1)
            labels = torch.cat([labels, labels.new_tensor(BOX_CORNER_LABELS).expand(count, 2)], dim=1)
        if prompts.boxes is None or self.decoder.checkpoint.family != "sam":
            points = torch.cat([points, points.new_zeros(count, 1, 2)], dim=1)
            labels = torch.cat([labels, labels.new_full((count, 1), PADDING_LABEL)], dim=1)
        return points + 0.5 / self.decoder.side, labels.long()  # SAM reads a coordinate as a pixel's center.

    def _select_outputs(self, masks: Masks, outputs: MaskOutputs) -> Masks:
        """Select from the four masks. SAM 2 and 3 replace an unstable single mask by the triple's best."""
        logits, predicted_iou = masks.logits, masks.predicted_iou
        single, triple = (
            Masks(logits[:, :1], predicted_iou[:, :1]),
            Masks(logits[:, 1:], predicted_iou[:, 1:]),
        )
        if outputs != "single" or self.decoder.checkpoint.family == "sam":
            return {"single": single, "triple": triple, "all": masks}[outputs]
        inner_area, outer_area = (
            (single.logits > threshold).flatten(1).sum(dim=1, dtype=torch.int32)
            for threshold in (0.05, -0.05)
        )
        selected = torch.where(inner_area >= 0.98 * outer_area, 0, 1 + triple.predicted_iou.argmax(dim=1))
        rows = torch.arange(len(logits))
        return Masks(logits[rows, selected, None], predicted_iou[rows, selected, None])
