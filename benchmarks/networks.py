"""Where the time goes: python benchmarks/networks.py PRESET...

Prints each encoder's rate as a share of a large matrix product's, and the share of a run spent outside them.
"""

import sys
import tempfile
import time
import timeit
from collections import Counter
from pathlib import Path
from pkgutil import resolve_name

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from masklike import Segmenter
from masklike.evaluation import sample_images
from masklike.models.checkpoints import fetch_checkpoint
from masklike.models.runtime.base import Graph, GraphOptions

IMAGE_COUNTS = {"fast": 100, "balanced": 50, "best": 12, "paper": 2}


class MatrixProduct(torch.nn.Linear):
    def forward(self, rows):
        return (super().forward(rows).amax(dim=1),)


def measure_peak_flops(runtime):
    rows = torch.rand(2048, 4096)
    network = runtime.load(
        "a matrix product", lambda: Graph(MatrixProduct(4096, 4096), (rows,)), GraphOptions()
    )
    return 2 * 2048 * 4096**2 / min(timeit.repeat(lambda: network(rows), number=1, repeat=10))


def count_flops(network):
    build = resolve_name(f"masklike.models.graphs.{network.image_graph_builder}")
    with torch.no_grad():
        graph = build(fetch_checkpoint(network.checkpoint), network.checkpoint.family, network.side)
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            graph.module.to("meta")(graph.example_inputs[0].to("meta"))
    return counter.get_total_flops()


def wrap_with_timer(function, key, seconds, calls):
    def run(*inputs):
        start = time.perf_counter()
        outputs = function(*inputs)
        seconds[key] += time.perf_counter() - start
        calls[key] += 1
        return outputs

    return run


def measure_preset(preset, directory):
    boxed = sample_images.write_timing_images(directory / "in", IMAGE_COUNTS[preset] + 1)
    first, *paths = sorted((directory / "in").iterdir())
    segmenter = Segmenter(preset)
    concept = segmenter.learn([boxed])
    segmenter.segment(first, concept, min_score=0)
    networks = [x for network in segmenter.networks for x in (network, *network._networks_by_side.values())]
    seconds, calls = Counter(), Counter()
    for network in networks:
        for key, graph in network._graphs.items():
            network._graphs[key] = wrap_with_timer(
                graph, network if network.image_graph_builder in key else key, seconds, calls
            )
    peak = measure_peak_flops(networks[0].runtime)
    start = time.perf_counter()
    for path in paths:  # One at a time, so that nothing overlaps.
        segmenter.segment(path, concept, min_score=0)
    total = time.perf_counter() - start
    peak = max(
        peak, measure_peak_flops(networks[0].runtime)
    )  # Twice, as a busy moment would flatter the networks.
    print(f"{preset}: {1 - seconds.total() / total:.0%} outside the networks; peak {peak / 1e9:.0f} GFLOPS")
    for network in filter(calls.get, networks):
        seconds_per_call = seconds[network] / calls[network]
        rate = count_flops(network) / seconds_per_call
        print(f"  {network.identity}: {seconds_per_call:.3f} s, {rate / 1e9:.0f} GFLOPS ({rate / peak:.0%})")


if __name__ == "__main__":
    for name in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as temporary_directory:
            measure_preset(name, Path(temporary_directory))
