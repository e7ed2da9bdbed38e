"""Compare commands on presets with the equivalent peer scripts, as whole processes.

python benchmarks/presets.py
"""

from measure import (
    CLI,
    format_duration,
    make_python_command,
    measure_processes,
    print_row,
    print_table_header,
)

TORCHINFO = """
import torchinfo, torchvision
torchinfo.summary(torchvision.models.vgg16(), (1, 3, 224, 224))
"""
TORCHVIEW = """
import torchview, torchvision
graph = torchview.draw_graph(torchvision.models.vgg16(), input_size=(1, 3, 224, 224), device="meta")
graph.visual_graph.render("vgg16", format="svg")
"""
COMPARISONS = {
    "summary D": ("torchinfo", TORCHINFO),
    "latency D --device h100": ("torchinfo", TORCHINFO),
    "diagram E --out vgg19.svg": ("torchview", TORCHVIEW),
}

if __name__ == "__main__":
    print_table_header(
        "Command", "Time", "Memory", "Peer", "Its time", "Its memory", "Faster", "Smaller"
    )
    for command, (peer, source) in COMPARISONS.items():
        our_cost, peer_cost = measure_processes(
            [*CLI, *command.split()], make_python_command(source), run_count=9
        )
        print_row(
            f"`{command}`", format_duration(our_cost.seconds), f"{our_cost.mib:.0f} MiB",
            peer, format_duration(peer_cost.seconds), f"{peer_cost.mib:,.0f} MiB",
            f"{peer_cost.seconds / our_cost.seconds:.1f}×", f"{peer_cost.mib / our_cost.mib:.0f}×",
        )  # fmt: skip
