"""Time every command on a small and a large model from each reader, beside the peers.

    python benchmarks/commands.py [list] [pytorch] [transformers] [onnx] [keras]

Commands run without the graph cache, and their times are CPU times. The processes of the first
table run two at a time. The table of second commands has elapsed times, which need an idle machine.
"""

import io
import json
import os
import sys
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import NamedTuple

from measure import (
    CLI,
    format_duration,
    make_python_command,
    measure_process,
    measure_processes,
    print_row,
    print_table_header,
)

import vgganalyze

CALL_BUDGET_SECONDS = 1.5  # a call is repeated, up to three times, until it has used this
COMMANDS = {  # column: (CLI arguments after MODEL, keywords of the library's function)
    "summary": ("", {}),
    "explain": ("", {}),
    "compare": ("D", {}),
    "check": ("--max-params 100G", {"max_params": "100G"}),
    "diagram": ("--out f.svg", {}),
    "latency": ("--device h100", {"device": "h100"}),
    "memory": ("", {}),
    "memory --fit": ("24GiB", {"fit": "24GiB"}),
    "memory --train": ("--device h100", {"train": True, "device": "h100"}),
    "scales": ("", {}),
    "report": ("--out r.html", {"out": "r.html"}),
    "stacks": ("", {}),
    "verify": ("", {}),
    "probe": ("{0}/a.png --weights {0}/a.pt", {"images": "a.png", "weights": "a.pt"}),
}
COMMON = tuple(COMMANDS)[:-3]
# A peer's script follows one that defines `build` and the input `x`, or the `path` of a file.
PEERS = {
    "thop": """import thop
with torch.device("meta"): thop.profile(build(), (x.to("meta"),))""",
    "FlopCounterMode": """from torch.utils.flop_counter import FlopCounterMode
with torch.device("meta"), torch.no_grad(), FlopCounterMode(): build()(x.to("meta"))""",
    "torchview": """import torchview
graph = torchview.draw_graph(build(), x.to("meta"), device="meta")
graph.visual_graph.render("f", format="svg")""",
    "onnx-tool": "import onnx_tool; onnx_tool.model_profile(path)",
    "Keras": "import keras; keras.saving.load_model(path).summary()",
}


class Model(NamedTuple):
    """`peers` maps the name of a peer to our command that does its job."""

    label: str
    argument: str
    commands: tuple[str, ...] = COMMON
    peers: dict[str, str] = {}  # noqa: RUF012
    peer_setup: str = ""
    inputs: str | None = None


def make_zoo_model(argument, commands, peer_model=None):
    zoo, _, name = (peer_model or argument).partition(":")
    create = "timm.create_model" if zoo == "timm" else "torchvision.models.get_model"
    setup = (
        f"import torch, {zoo}; x = torch.rand(1, 3, 224, 224)\n"
        f"build = lambda: {create}({name!r}).eval()"
    )
    return Model(
        f"`{argument}`", argument, commands, {"thop": "summary", "torchview": "diagram"}, setup
    )


def iter_list_models():
    yield make_zoo_model("B", (*COMMON, "stacks"), "torchvision:vgg13")
    layers = " ".join(f"conv3-{8 + n % 7} bn" for n in range(500))
    yield Model("A list of 1,000 layers", f"{layers} gap FC-10", (*COMMON, "stacks"))


def iter_pytorch_models():
    import torch
    import torchvision

    torch.save(torchvision.models.mobilenet_v2().state_dict(), "a.pt")
    torchvision.utils.save_image(torch.rand(3, 300, 300), "a.png")
    yield make_zoo_model("torchvision:mobilenet_v2", (*COMMON, "verify", "probe"))
    yield make_zoo_model("timm:davit_base", COMMON)
    loop = f"{Path(__file__).resolve().with_name('models.py')}:RecurrentLoop"
    commands = ("summary", "memory --fit", "scales", "report")
    yield Model("A 1,000-step loop", loop, commands, inputs="1x1000x32")


def iter_transformers_models():
    for label, name in (("OPT 125M", "OPT"), ("OLMo 2 7B", "Olmo2")):
        path = Path(f"{name}.json").resolve()
        config = {"model_type": name.lower(), "architectures": [f"{name}ForCausalLM"]}
        path.write_text(json.dumps(config))
        setup = (
            "import torch, transformers; x = torch.zeros(1, 512, dtype=torch.int64)\n"
            f"build = lambda: transformers.{name}ForCausalLM(transformers.{name}Config()).eval()"
        )
        yield Model(f"{label}, config", str(path), COMMON, {"FlopCounterMode": "summary"}, setup)


def make_file_model(path, is_small, peer):
    path, commands = Path(path).resolve(), COMMON + ("verify",) * is_small
    return Model(f"`{path.name}`", str(path), commands, {peer: "summary"}, f"path = {str(path)!r}")


def iter_onnx_models():
    import torch
    import torchvision

    for name in ("mnasnet0_75", "convnext_base"):
        module, path = torchvision.models.get_model(name).eval(), f"{name}.onnx"
        for parameter in module.parameters():  # or the exporter would merge the equal ones
            torch.nn.init.normal_(parameter, std=0.01)
        torch.onnx.export(module, (torch.zeros(1, 3, 224, 224),), path, dynamo=False)
        yield make_file_model(path, name == "mnasnet0_75", "onnx-tool")


def iter_keras_models():
    import keras

    for name in ("MobileNet", "Xception"):
        getattr(keras.applications, name)(weights=None).save(path := f"{name}.keras")
        yield make_file_model(path, name == "MobileNet", "Keras")


READERS = {
    "list": iter_list_models,
    "pytorch": iter_pytorch_models,
    "transformers": iter_transformers_models,
    "onnx": iter_onnx_models,
    "keras": iter_keras_models,
}


def build_command(model, command):
    name, *options = f"{command} {COMMANDS[command][0]}".split()
    options += ["--input", model.inputs] if model.inputs else []
    return [*CLI, name, model.argument, *(option.format(Path.cwd()) for option in options)]


def call_library(model, command):
    name, keywords = command.split()[0], COMMANDS[command][1]
    function = getattr(vgganalyze, "analyze" if name == "summary" else name)
    models = [model.argument, *["D"] * (name == "compare")]
    repr(function(*models, inputs=model.inputs, no_cache=True, **keywords))  # a table is lazy


def time_call(function):
    """The minimum CPU time. The first run of a slow call is the only one."""
    times = []
    while len(times) < 3 and sum(times) < CALL_BUDGET_SECONDS:
        start = time.process_time()
        with redirect_stdout(io.StringIO()):
            function()
        times.append(time.process_time() - start)
    return min(times)


def time_process(model, command):
    return measure_process([*build_command(model, command), "--no-cache"]).cpu_seconds


def format_ratios(seconds):
    base = seconds["summary"]
    ratios = [f"{seconds[x] / base:.1f}×" if x in seconds else "" for x in list(COMMANDS)[1:]]
    return format_duration(base), *ratios


def benchmark_model(model):
    """Yield the rows of `model`, each after the index of its table."""
    call_library(model, "summary")  # imports the model's code
    calls = {x: time_call(partial(call_library, model, x)) for x in model.commands}
    with ThreadPoolExecutor(2) as pool:
        seconds = pool.map(partial(time_process, model), model.commands)
        processes = dict(zip(model.commands, seconds, strict=True))
    yield 0, model.label, *format_ratios(processes)
    yield 1, model.label, *format_ratios(calls)
    for peer, command in model.peers.items():
        source = f"{model.peer_setup}\n{PEERS[peer]}"
        cost = measure_process(make_python_command(source))
        exec(model.peer_setup, namespace := {})
        cells = []
        for ours, theirs in (
            (time_process(model, command), cost.cpu_seconds),
            (calls[command], time_call(partial(exec, PEERS[peer], namespace))),
        ):
            cells += format_duration(ours), f"{theirs / ours:.1f}×"
        yield 2, f"{model.label}, `{command}`", peer, *cells
        if "build" in namespace:  # a preset, or a model whose graph the warm-up run caches
            (second,) = measure_processes(build_command(model, command), run_count=3)
            ratios = f"{cost.seconds / second.seconds:.1f}×", f"{cost.mib / second.mib:.0f}×"
            yield 3, f"{model.label}, `{command}`", peer, format_duration(second.seconds), *ratios


def print_tables(readers):
    columns = [f"`{command}`" for command in COMMANDS]
    headers = (
        ("Process", *columns),
        ("Call", *columns),
        ("Command", "Peer", "Process", "Faster", "Call", "Faster"),
        ("Second command", "Peer", "Time", "Faster", "Smaller"),
    )
    rows = [row for x in readers for model in READERS[x]() for row in benchmark_model(model)]
    for index, header in enumerate(headers):
        print_table_header(*header)
        for _, *cells in (row for row in rows if row[0] == index):
            print_row(*cells)
        print()


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - READERS.keys():
        sys.exit(f"Unknown reader {min(unknown)!r}. The readers are {', '.join(READERS)}.")
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        os.environ |= {"XDG_CACHE_HOME": directory, "KERAS_BACKEND": "torch"}
        print_tables(sys.argv[1:] or READERS)
