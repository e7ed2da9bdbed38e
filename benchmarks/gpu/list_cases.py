"""Print the cases of one suite as JSON lines, for `measure_models.py`.

Usage: list_cases.py SUITE
"""

import json
import sys
from itertools import product

VISION_MODELS = [
    f"torchvision:{name}"
    for name in (
        *("vgg16", "resnet50", "densenet121", "mobilenet_v3_large", "efficientnet_b0"),
        *("convnext_tiny", "vit_b_16", "swin_t", "vgg16_bn", "alexnet", "resnet18"),
        *("mobilenet_v2", "regnet_y_1_6gf", "shufflenet_v2_x1_0"),
    )
]
# No rule was developed on the measurements of these models.
HELD_OUT_MODELS = [
    *(f"torchvision:{name}" for name in ("resnext50_32x4d", "wide_resnet50_2", "squeezenet1_1")),
    *(f"torchvision:{name}" for name in ("mnasnet1_0", "efficientnet_v2_s", "vit_b_32", "vgg11")),
    *(f"timm:{name}" for name in ("deit_small_patch16_224", "mixer_b16_224", "resnet26d")),
    *(f"timm:{name}" for name in ("darknet53", "poolformer_s12", "ese_vovnet39b", "xception41")),
]
SGD, ADAMW = {"optimizer": "sgd"}, {"optimizer": "adamw"}
BF16, FP16 = {"amp": "bfloat16"}, {"amp": "float16"}


def list_rule_cases():
    from rule_models import BLOCKS, RECURRENT_LAYERS

    for name, step, amp in product([*BLOCKS, *RECURRENT_LAYERS], ({}, SGD), ({}, BF16)):
        yield {"model": f"rule:{name}"} | step | amp
    for step, amp in product(({}, SGD, ADAMW, {"optimizer": "adam"}), ({}, BF16)):
        yield {"model": "rule:mlp"} | step | amp


def list_autocast_cases():
    from rule_models import OPERATORS

    for name, amp in product(sorted(OPERATORS), (BF16, FP16)):
        yield {"model": f"operator:{name}"} | amp


def list_vision_cases():
    for model, batch, amp, step in product(VISION_MODELS, (1, 64), ({}, BF16), ({}, SGD)):
        yield {"model": model, "batch": 8 if step and batch == 1 else batch} | step | amp


def list_held_out_cases():
    steps = ((1, {}), (32, {}), (32, FP16), (32, SGD), (8, ADAMW), (48, ADAMW | BF16))
    for model, (batch, options) in product(HELD_OUT_MODELS, steps):
        yield {"model": model, "batch": batch} | options


def list_language_cases():
    lora, checkpointing = {"lora_rank": 16}, {"checkpointing": True}

    def make_case(name, batch, length, options):
        return {"model": f"config:{name}", "batch": batch, "sequence_length": length} | options

    for name in ("gpt2", "bert-base", "llama-small"):
        for batch, amp in product((1, 8), ({}, BF16)):
            yield make_case(name, batch, 512, amp)
        for options in ({}, BF16, BF16 | checkpointing, BF16 | lora):
            yield make_case(name, 8, 512, ADAMW | options)
        if name != "bert-base":
            for batch, count in product((1, 16), (1, 16)):
                yield make_case(name, batch, 512, {"dtype": "bfloat16", "new_tokens": count})
    for name in ("llama-3.1-8b", "gemma-2-2b"):
        dtype = {"dtype": "bfloat16"}
        for length in (512, 4096):
            yield make_case(name, 1, length, dtype)
        for (batch, length), count in product(((1, 512), (16, 512), (1, 6144)), (1, 16)):
            yield make_case(name, batch, length, dtype | {"new_tokens": count})
        for options in (lora, lora | checkpointing):
            yield make_case(name, 1, 2048, dtype | ADAMW | options)
    for options in ({}, checkpointing):
        yield make_case("gemma-2-2b", 2, 1024, {"dtype": "bfloat16"} | ADAMW | options)


def list_context_cases():
    yield {"model": "torchvision:resnet50", "batch": 1}
    yield {"model": "torchvision:resnet50", "batch": 64} | SGD
    yield {"model": "torchvision:vit_b_16", "batch": 64} | ADAMW | BF16


def list_fit_cases(gibibytes, models, steps):
    limit = {"capacity_bytes": gibibytes * 2**30}
    for model, step in product(models, steps):
        yield {"model": model} | step | limit | {"batch_hint": gibibytes * (14 if step else 90)}
    for amp in ({}, BF16):
        case = {"model": "config:llama-small", "sequence_length": 512} | ADAMW | amp
        yield case | limit | {"batch_hint": gibibytes * 2}


SUITES = {
    "rules": list_rule_cases,
    "autocast": list_autocast_cases,
    "vision": list_vision_cases,
    "held_out": list_held_out_cases,
    "language": list_language_cases,
    "context": list_context_cases,
    "fit8": lambda: list_fit_cases(8, VISION_MODELS[:8], (SGD, ADAMW | BF16, {})),
}

if __name__ == "__main__":
    for case in SUITES[sys.argv[1]]():
        print(json.dumps(case))
