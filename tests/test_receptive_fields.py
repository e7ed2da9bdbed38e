"""Receptive fields of traced models against the support of the input gradient."""

import pytest
import torch
from oracles import Net, measure_field_size
from torch import nn
from torch.nn import functional as F
from torchvision import models

import vgganalyze


def build_conv(kernel=3, stride=1, channels=(2, 2), **options):
    return nn.Conv2d(*channels, kernel, stride, **{"padding": kernel // 2} | options)


def build_resize_model(**options):
    return Net(lambda x, a, b: b(F.interpolate(a(x), **options)), build_conv(3, 2), build_conv())


def compute_output_field(module, shape):
    result = vgganalyze.analyze(module, inputs=shape)
    return result.fields.get_field(result.graph.outputs[0])


IMAGE = (1, 2, 96, 96)
LOCAL_MODELS = {
    "residual": Net(
        lambda x, a, b, c: c(x + b(a(x))), build_conv(), build_conv(5), build_conv(3, 2)
    ),
    "concat": Net(
        lambda x, a, b, c: c(torch.cat([a(x), b(x)], 1)),
        build_conv(1),
        build_conv(7),
        build_conv(channels=(4, 2)),
    ),
    "offset branches": Net(lambda x, a: a(x)[..., 4:, 4:] + a(x)[..., :-4, :-4], build_conv()),
    "dilation": nn.Sequential(
        build_conv(3, 2), build_conv(3, dilation=(3, 2)), build_conv(2, dilation=2)
    ),
    "transposed": nn.Sequential(
        build_conv(3, 2), build_conv(3, 2), nn.ConvTranspose2d(2, 2, 4, 2, 1), build_conv()
    ),
    "dilated transposed": nn.Sequential(
        build_conv(3, 2), nn.ConvTranspose2d(2, 2, 3, 3, 1, dilation=2)
    ),
    "nearest": build_resize_model(scale_factor=2),
    "nearest by 1.5": build_resize_model(scale_factor=1.5),
    "nearest exact": build_resize_model(scale_factor=1.5, mode="nearest-exact"),
    "bilinear": build_resize_model(scale_factor=4, mode="bilinear"),
    "bicubic": build_resize_model(scale_factor=2, mode="bicubic"),
    "bilinear down": build_resize_model(scale_factor=0.5, mode="bilinear"),
    "antialiased": build_resize_model(scale_factor=0.5, mode="bilinear", antialias=True),
    "padding": nn.Sequential(
        nn.ZeroPad2d((3, 0, 1, 2)), build_conv(3, 2), nn.ReflectionPad2d(2), build_conv()
    ),
    "channels last": Net(
        lambda x, a, n, b, c: c(b(n(a(x).movedim(1, 3))).permute(0, 3, 1, 2)),
        build_conv(7, channels=(2, 4)),
        nn.LayerNorm(4),
        nn.Linear(4, 2),
        build_conv(3, 2),
    ),
    "tokens and back": Net(
        lambda x, a, b, c: c(b(a(x).flatten(2).mT).mT.unflatten(2, (24, 24))),
        build_conv(4, 4, padding=0),
        nn.Linear(2, 2),
        build_conv(),
    ),
    "pixel shuffle": nn.Sequential(build_conv(3, 2, (2, 8)), nn.PixelShuffle(2), build_conv()),
    "pixel unshuffle": nn.Sequential(
        build_conv(), nn.PixelUnshuffle(2), build_conv(channels=(8, 2))
    ),
    "space to depth": Net(
        lambda x, a: a(torch.cat([x[..., ::2, ::2], x[..., 1::2, 1::2]], 1)),
        build_conv(channels=(4, 2)),
    ),
    "adaptive pooling": nn.Sequential(build_conv(), nn.AdaptiveAvgPool2d(36), build_conv()),
    **{
        f"{name} indices": Net(
            lambda x, a, b, rows=rows: b(a(x).index_select(2, rows)[..., rows]),
            build_conv(),
            build_conv(),
        )
        for name, rows in {
            "even": torch.arange(32) * 2,
            "every third": torch.arange(32) * 3,
            "nearest": torch.arange(144) * 2 // 3,
            "symmetric": torch.tensor([1, 0, *range(96), 95, 94]),
        }.items()
    },
    "u-net": Net(
        lambda x, a, b, up, c: c(torch.cat([x, up(b(a(F.avg_pool2d(x, 2))))], 1)),
        build_conv(),
        build_conv(),
        nn.ConvTranspose2d(2, 2, 2, 2),
        build_conv(channels=(4, 2)),
    ),
}


@pytest.mark.parametrize("name", LOCAL_MODELS)
def test_local_field_matches_the_gradient_support(name):
    field = compute_output_field(LOCAL_MODELS[name], IMAGE)
    assert field.size == measure_field_size(LOCAL_MODELS[name], IMAGE, unit_count=8)
    assert field.exact and not field.is_global


def test_1d_and_3d_fields_match_the_gradient_support():
    model_1d = nn.Sequential(nn.Conv1d(2, 2, 5, 2), nn.AvgPool1d(3), nn.Conv1d(2, 2, 3, dilation=4))
    assert compute_output_field(model_1d, (1, 2, 200)).size == measure_field_size(
        model_1d, (1, 2, 200)
    )
    model_3d = nn.Sequential(nn.Conv3d(2, 2, (1, 3, 5), (1, 2, 2)), nn.Conv3d(2, 2, 3))
    assert compute_output_field(model_3d, (1, 2, 9, 24, 24)).size == measure_field_size(
        model_3d, (1, 2, 9, 24, 24)
    )


SELECTIONS = {
    "row": lambda y: y[:, :, 9],
    "pixel": lambda y: y[:, :, 9, 20],
    "squeezed slice": lambda y: y[..., 9:10].squeeze(3),
    "averaged slice": lambda y: y[..., 9:10].mean(3),
    "gathered row": lambda y: y.index_select(2, torch.tensor([9])).squeeze(2),
    "token": lambda y: y.flatten(2)[:, :, 9 * 48 + 20],
    "two rows": lambda y: y[:, :, 9] + y[:, :, 12],
}


@pytest.mark.parametrize("name", SELECTIONS)
def test_indexing_an_image_axis_keeps_the_field_of_that_position(name):
    module = Net(lambda x, a: SELECTIONS[name](a(x)), build_conv(5, 2))
    x = torch.rand(IMAGE, requires_grad=True)
    output = module(x)[0, 0]
    output[tuple(side // 2 for side in output.shape)].backward()
    support = x.grad[0].abs().sum(0).nonzero()
    expected_size = tuple((support.amax(0) - support.amin(0) + 1).tolist())
    assert compute_output_field(module, IMAGE) == (expected_size, None, False, True)


def test_selected_row_that_meets_every_row_gives_an_upper_bound():
    module = Net(lambda x, a: (y := a(x)) - y[:, :, 9, None], build_conv())
    field = compute_output_field(module, IMAGE)
    assert not field.exact and field.size[0] >= 96 - 8 and field.size[1] == 3


def test_stride_is_a_fraction_after_upsampling():
    assert compute_output_field(build_resize_model(scale_factor=4), IMAGE).stride == (0.5, 0.5)


def test_convnext_field_matches_the_gradient_support():
    block = models.convnext.CNBlockConfig
    features = models.ConvNeXt([block(4, 8, 2), block(8, None, 1)]).features
    shape = (1, 3, 160, 160)
    assert compute_output_field(features, shape)[::3] == (measure_field_size(features, shape), True)


def test_swin_field_matches_the_gradient_support():
    features = models.SwinTransformer([2, 2], 8, [2, 2], [1, 1], [4, 4]).features
    shape = (1, 3, 128, 128)
    assert compute_output_field(features, shape)[::3] == (
        measure_field_size(features, shape, 4, True),
        True,
    )


@pytest.mark.parametrize("name", ["resnet50", "resnet101"])
def test_resnet_fields_match_the_reference(name, reference):
    size = reference["torchvision_receptive_fields"]["last_convolution"][name]
    field = vgganalyze.analyze(f"torchvision:{name}").layer("layer4.2.conv3").receptive_field
    assert field == ((size, size), (32, 32), False, True)


def test_gated_output_is_global_and_keeps_its_local_field():
    gated = Net(lambda x, a: (y := a(x)) * y.mean((2, 3), keepdim=True).sigmoid(), build_conv(5))
    assert compute_output_field(gated, IMAGE) == ((5, 5), (1, 1), True, True)


def test_untrackable_op_gives_an_upper_bound():
    warp = Net(
        lambda x, a: F.grid_sample(x, a(x).permute(0, 2, 3, 1), align_corners=False), build_conv()
    )
    field = compute_output_field(warp, IMAGE)
    assert not field.exact
    assert field.size == (96, 96)


def test_non_image_input_has_no_receptive_field():
    assert compute_output_field(nn.Linear(4, 4), (1, 4)) is None
