"""Time `analyze(module)` with every column, against each peer on its fastest device.

python benchmarks/modules.py [TORCHVISION_NAME...]
"""

import copy
import sys
import tempfile
import warnings
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from timeit import timeit

import thop
import torch
import torchinfo
import torchlens
from measure import (
    CLI,
    format_duration,
    make_python_command,
    measure_processes,
    print_row,
    print_table_header,
    time_calls,
)
from torch.utils.flop_counter import FlopCounterMode
from torchvision import models

import vgganalyze

MODELS = [
    "vgg16", "resnet18", "resnet50", "densenet121", "googlenet", "mobilenet_v3_large",
    "efficientnet_b0", "regnet_y_1_6gf", "shufflenet_v2_x1_0", "convnext_tiny", "vit_b_16",
    "swin_t",
]  # fmt: skip
MODEL_FILE_TEMPLATE = "import torchvision\n\ndef build():\n    return torchvision.models.{}()\n"


def count_macs_with_pytorch(module, x):
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        module(x)
    return counter.get_total_flops() / 2


PEERS = {  # each returns MACs
    "thop": lambda net, x: thop.profile(net, (x,), verbose=False)[0],
    "torchinfo": lambda net, x: torchinfo.summary(net, input_data=x, verbose=0).total_mult_adds,
    "FlopCounterMode": count_macs_with_pytorch,
}


def find_working_peers(module, x):
    """Each peer gets a copy of `module`, because thop leaves its buffers registered."""
    peer_calls = {}
    for device in ("cpu", "meta"):
        for name, peer in PEERS.items():
            call = partial(peer, copy.deepcopy(module).to(device), x.to(device))
            with suppress(Exception):
                call()
                peer_calls[f"{name} ({device})"] = call
    return peer_calls


def serialize_analysis(module, x):
    return vgganalyze.analyze(module, inputs=x).to_dict()


def benchmark_calls(names):
    print_table_header(
        "Model", "First call", "Ours", "Fastest peer", "Its time", "Faster", "torchlens", "Faster"
    )
    serialize_analysis(models.vgg11(), torch.rand(1, 3, 32, 32))  # the imports
    ratios = []
    for name in names:
        module, x = models.get_model(name).eval(), torch.rand(1, 3, 224, 224)
        peers = find_working_peers(module, x)
        analyze = partial(serialize_analysis, module, x)
        first_time = timeit(analyze, number=1)
        our_time, *peer_times = time_calls(analyze, *peers.values())
        best_peer_time, peer = min(zip(peer_times, peers, strict=True))
        (torchlens_time,) = time_calls(
            partial(torchlens.summary, copy.deepcopy(module), x), run_count=2
        )
        ratios.append((best_peer_time / our_time, torchlens_time / our_time))
        print_row(
            name,
            format_duration(first_time),
            format_duration(our_time),
            peer,
            format_duration(best_peer_time),
            f"{best_peer_time / our_time:.1f}×",
            format_duration(torchlens_time),
            f"{torchlens_time / our_time:.0f}×",
        )
    peer_speedup, torchlens_speedup = map(geometric_mean, zip(*ratios, strict=True))
    print_row(
        "Geometric mean", "", "", "", "", f"{peer_speedup:.1f}×", "", f"{torchlens_speedup:.0f}×"
    )


def compare_mac_counts(names):
    """Call each tool in its typical configuration: on the CPU, in eval mode."""
    print_table_header("Model", "Published by torchvision", "vgganalyze", *PEERS)
    for name in names:
        module, x = models.get_model(name).eval(), torch.rand(1, 3, 224, 224)
        mac_counts = [vgganalyze.analyze(module, inputs=x).totals.macs]
        mac_counts += [peer(copy.deepcopy(module), x) for peer in PEERS.values()]
        published = models.get_model_weights(name).DEFAULT.meta["_ops"]
        print_row(name, f"{published:.3f}", *(f"{macs / 1e9:.3f}" for macs in mac_counts))


def benchmark_processes(names):
    print_table_header(
        "`summary file.py:build`", "The file imports", "Time", "Those imports alone", "Ratio"
    )
    with tempfile.TemporaryDirectory() as directory:
        cases = [("U-Net", f"{Path(__file__).resolve().with_name('models.py')}:UNet", "torch")]
        for name in names:
            (path := Path(directory, f"my_{name}.py")).write_text(MODEL_FILE_TEMPLATE.format(name))
            cases.append((name, f"{path}:build", "torchvision"))
        for name, model, library in cases:
            our_cost, import_cost = measure_processes(
                [*CLI, "summary", model], make_python_command(f"import {library}")
            )
            ratio = our_cost.seconds / import_cost.seconds
            print_row(
                name,
                library,
                format_duration(our_cost.seconds),
                format_duration(import_cost.seconds),
                f"{ratio:.2f}",
            )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    benchmark_processes(["vgg16", "resnet50", "vit_b_16", "densenet201"])
    print()
    benchmark_calls(sys.argv[1:] or MODELS)
    print()
    compare_mac_counts(["vgg16", "resnet50", "convnext_tiny", "vit_b_16", "swin_t"])
