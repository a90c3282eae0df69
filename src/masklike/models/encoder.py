"""The feature encoder."""

from torch import Tensor

from masklike.models.network import PretrainedNetwork
from masklike.models.protocols import Features


class FeatureEncoder(PretrainedNetwork):
    """DINOv2, DINOv3, ResNet or EfficientNet. Implements `protocols.Encoder`."""

    image_graph_builder = "features:build_feature_graph"

    @property
    def baseline_similarity(self) -> float:
        return self.checkpoint.baseline_similarity

    def encode(self, pixels: Tensor) -> Features:
        return Features(*self.run_on_image(pixels))
