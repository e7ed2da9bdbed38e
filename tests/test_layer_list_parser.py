"""Parsing of layer lists from strings, Python lists and files."""

import codecs

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import vgganalyze
from vgganalyze import InputError

CANONICAL = "conv3-8 conv3-8 maxpool conv1-16 FC-10 softmax"


def compute_metrics(model, **options):
    data = vgganalyze.analyze(model, **options).to_dict()
    return data["layers"], data["totals"]


@pytest.mark.parametrize(
    "text",
    [
        "CONV3-8, Conv3-8, MaxPool, CONV1-16, fc-10, Soft-Max",
        "conv3-8\r\n\r\nconv3-8\r\nmaxpool\r\nconv1-16\r\nFC-10\r\nsoftmax\r\n",
        "conv3-8 x2  # two of them\nmaxpool conv1-16 FC-10 softmax",
        "(conv3-8)×2 → maxpool → conv1–16 → FC‑10 → softmax",
        "conv3-8\tconv3-8;\u00a0maxpool2(stride=2) conv1x1-16(pad=0) flatten FC 10 softmax",
        "cfg = [8, 8, 'M', 'conv1-16', \"FC-10\", ‘softmax’,]",
        "conv3-8 relu conv3-8(pad=same) relu maxpool conv1-16 relu FC-10 softmax",
    ],
)
def test_alternative_spellings_parse_identically(text):
    assert compute_metrics(text) == compute_metrics(CANONICAL)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("bom", [b"", codecs.BOM_UTF8])
def test_file_is_parsed_with_any_newline_and_optional_bom(tmp_path, bom, newline):
    path = tmp_path / "mon réseau.txt"
    path.write_bytes(bom + newline.join(["# née", *CANONICAL.split(), "", ""]).encode())
    assert compute_metrics(path) == compute_metrics(str(path)) == compute_metrics(CANONICAL)


def test_utf16_file_error_names_the_encoding(tmp_path):
    (path := tmp_path / "net.txt").write_text(CANONICAL, encoding="utf-16")
    with pytest.raises(InputError, match="UTF-16"):
        vgganalyze.analyze(path)


def test_non_utf8_bytes_are_allowed_only_in_comments(tmp_path):
    (path := tmp_path / "net.txt").write_text(f"{CANONICAL} # née", encoding="cp1252")
    assert compute_metrics(path) == compute_metrics(CANONICAL)
    path.write_text("conv3-8(name=née)", encoding="cp1252")
    with pytest.raises(InputError, match="not UTF-8"):
        vgganalyze.analyze(path)


def test_python_list_gets_the_vgg_head():
    vgg11 = [64, "M", 128, "M", 256, 256, "M", 512, 512, "M", 512, 512, "M"]
    assert compute_metrics(str(vgg11)) == compute_metrics(vgg11) == compute_metrics("A")


def test_input_token_sets_the_input_shape():
    assert compute_metrics(f"input-1x28x28 {CANONICAL}") == compute_metrics(
        CANONICAL, inputs="1x1x28x28"
    )


def test_relu_is_implied_unless_overridden_or_last():
    def list_extras(text):
        return [layer.extras for layer in vgganalyze.analyze(text, size=8).layers]

    assert list_extras("conv3-4 bn conv3-4 noact conv3-4 bn gelu FC-4 dropout FC-2") == [
        ("batchnorm", "relu"), (), ("batchnorm", "gelu"), ("relu", "dropout"), (),
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("arguments", "fragments"),
    [
        (["vgg61"], ["Did you mean vgg"]),
        (["resnet50"], ["torchvision:resnet50"]),
        (["conv3-64\nmaxpol\nFC-10"], ["Line 2", "maxpol", "Did you mean maxpool?"]),
        (["D", "--size", "16"], ["pool5", "32"]),
        (["D", "--size", "big"], ["--size", "'big'"]),
        (["D", "--batch", "0"], ["--batch"]),
        (["D", "--dtype", "float23"], ["float32"]),
        (["D", "--input", "1x3x224"], ["1x3x224x224"]),
        (["D+gapp"], ["gap"]),
        (["conv3-64(strid=2)"], ["strid", "stride"]),
        (["conv3-64(groups=2)"], ["groups", "3 input"]),
        (["FC-10 conv3-8"], ["feature map"]),
        (["(conv3-8 maxpool"], ["never closed"]),
        (["missing.txt"], ["no file missing.txt"]),
        (["weights.pth"], ["checkpoint", "file.py:name"]),
        (["."], ["directory"]),
        ([""], ["Unknown model"]),
    ],
)
def test_invalid_model_or_option_exits_with_2(cli, arguments, fragments):
    run = cli("summary", *arguments)
    assert (run.status, run.out) == (2, "")
    assert all(fragment in run.err for fragment in fragments), run.err


@pytest.mark.parametrize(
    ("model", "options", "limit"),
    [
        ("conv3-8 x50001", {}, "50,000"),
        ("(((conv3-8 x999) x999) x999) x999", {}, "50,000"),
        ("(" * 17 + "conv3-8" + ")" * 17, {}, "16 deep"),
        ("conv5000-8", {}, "4,096"),
        ("FC-" + "9" * 5000, {}, "an integer"),
        ("D", {"size": 10**7}, "1,000,000"),
        ("D", {"inputs": "1x" * 20 + "1"}, "8"),
    ],
)
def test_exceeded_limit_is_named_in_the_error(model, options, limit):
    with pytest.raises(InputError, match=limit):
        vgganalyze.analyze(model, **options)


def test_oversized_file_is_rejected(tmp_path):
    (path := tmp_path / "net.txt").write_bytes(b"conv3-8 " * 2**19)
    with pytest.raises(InputError, match="too large"):
        vgganalyze.analyze(path)


_NUMBERS = st.sampled_from(["0", "1", "2", "3", "7", "64", "-1", "0.5", "2x3", "4096", "٣", ""])
_SETTINGS = st.builds(
    "({}={})".format,
    st.sampled_from(["stride", "pad", "dilation", "groups", "bias", "ceil", "size", "name", "p"]),
    _NUMBERS | st.sampled_from(["same", "true", "'a b'"]),
)
_LAYERS = st.builds(
    lambda template, a, b, settings: template.format(a, b) + settings,
    st.sampled_from([
        "conv{}-{}", "FC-{}", "maxpool", "avgpool{}", "adaptiveavgpool{}", "gap", "bn", "LRN",
        "relu", "noact", "dropout", "flatten", "softmax", "M", "{}", "x{}", "input-{}x{}x8",
    ]),
    _NUMBERS, _NUMBERS, st.just("") | _SETTINGS,
)  # fmt: skip
_EDITS = st.lists(st.sampled_from(["+gap", "+dense", "+bn", "+features", "+bigkernels", "+"]))
_TOKENS = _LAYERS | _LAYERS | st.sampled_from("()[],#\n") | st.text(max_size=3)
_MODELS = st.builds(
    lambda body, edits: body + "".join(edits[:3]),
    st.lists(_TOKENS, max_size=8).map(" ".join) | st.sampled_from(["A", "alexnet"]),
    _EDITS,
)


def assert_valid_result_or_input_error(model, **options):
    try:
        result = vgganalyze.analyze(model, **options)
    except InputError as error:
        assert 10 < len(str(error)) < 1000
        return
    assert sum(layer.params for layer in result.layers) == result.totals.params
    assert all(result.render(output_format) for output_format in ("table", "json", "csv"))


@given(_MODELS, st.sampled_from([None, 1, 32, "7x300"]), st.sampled_from([None, 3]))
def test_fuzzed_layer_list_parses_or_raises_input_error(model, size, classes):
    assert_valid_result_or_input_error(model, size=size, classes=classes)


@given(st.text(st.characters(exclude_characters=":/")))  # these would name code or a file
@example("~\0")
def test_fuzzed_model_string_parses_or_raises_input_error(model):
    assert_valid_result_or_input_error(model)


@given(
    st.sampled_from(["size", "inputs", "dtype", "batch"]),
    st.text("0123x×,:- .()ef16intpx", max_size=16),
)
def test_fuzzed_option_parses_or_raises_input_error(name, text):
    assert_valid_result_or_input_error("conv3-2 gap FC-2", **{name: text})


@pytest.mark.parametrize(
    ("text", "expected_name"),
    [
        ("conv3-8  maxpool\nFC-10", "conv3-8 maxpool FC-10"),
        (
            "conv3-64 x2 maxpool conv3-128 x2 maxpool conv3-256 x3 maxpool FC-512 FC-10",
            "9-layer network",
        ),
        ("conv3-8 x2  # the stem\nFC-10", "3-layer network"),
    ],
)
def test_typed_list_has_a_whole_name(text, expected_name):
    result = vgganalyze.analyze(text)
    assert result.to_dict()["model"] == expected_name
    assert result.render().startswith(expected_name)
