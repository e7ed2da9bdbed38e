"""The inputs of models that take an image or audio with text, against real runs."""

import pytest
import torch
import transformers
from transformer_runs import measure_run

import vgganalyze

SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
TEXT = SIZES | {"vocab_size": 99, "num_key_value_heads": 2, "max_position_embeddings": 1024}
VISION = SIZES | {"image_size": 32, "patch_size": 8}
IMAGE = {"pixel_values": (2, 3, 32, 32)}
# The class, its config, its other inputs, and the number of placeholder tokens for one sample.
CASES = {
    "llava": (
        "LlavaForConditionalGeneration",
        {"vision_config": VISION, "image_token_index": 7},
        IMAGE,
        16,
    ),
    "gemma3": (
        "Gemma3ForConditionalGeneration",
        {"vision_config": VISION, "image_token_index": 7, "mm_tokens_per_image": 4},
        IMAGE,
        4,
    ),
    "voxtral": (
        "VoxtralForConditionalGeneration",
        {
            "audio_config": SIZES | {"intermediate_size": 128, "max_source_positions": 20},
            "audio_token_id": 7,
        },
        {"input_features": (2, 128, 40)},
        5,
    ),
}


def create_model(directory, class_name, **values):
    model_class = getattr(transformers, class_name)
    config = model_class.config_class(architectures=[class_name], **values)
    config.save_pretrained(directory)
    return model_class(config).eval()


def create_case(name, directory):
    class_name, values, shapes, placeholder_count = CASES[name]
    inputs = {"input_ids": torch.randint(10, 99, (2, 30))}
    inputs["input_ids"][:, 3 : 3 + placeholder_count] = 7
    inputs |= {key: torch.rand(shape) for key, shape in shapes.items()}
    specs = [f"{key}={'x'.join(map(str, shape))}" for key, shape in shapes.items()]
    return create_model(directory, class_name, text_config=dict(TEXT), **values), inputs, specs


@pytest.mark.parametrize("name", CASES)
def test_ids_hold_a_placeholder_for_each_feature(name, tmp_path):
    model, inputs, specs = create_case(name, tmp_path)
    with torch.no_grad():
        macs = measure_run(model, inputs, lambda: model(**inputs))[2]
    for source in (tmp_path, model):
        result = vgganalyze.analyze(source, inputs=specs, tokens=30)
        assert (result.totals.macs, result.graph.warning) == (macs, "")
    default_ids = vgganalyze.analyze(tmp_path, inputs=specs).graph.inputs[0]
    assert default_ids.shape == (2, 512 + CASES[name][3])


def test_generation_from_an_image(tmp_path):
    model, inputs, _ = create_case("llava", tmp_path)
    lengths = {"max_new_tokens": 6, "min_new_tokens": 6, "suppress_tokens": [7]}
    _, peak_bytes, macs = measure_run(model, inputs, lambda: model.generate(**inputs, **lengths))
    result = vgganalyze.memory(tmp_path, size=32, batch=2, tokens=30, new_tokens=6, device="cpu")
    assert result.to_dict()["macs"] == macs
    assert result.peak_bytes == pytest.approx(peak_bytes, rel=0.03)


def test_sequence_without_room_for_the_image_is_refused(tmp_path):
    create_case("llava", tmp_path)
    with pytest.raises(vgganalyze.InputError, match="must hold the 16 tokens of its image"):
        vgganalyze.analyze(tmp_path, size=32, tokens=16)


def test_captioner_trains_with_an_image(tmp_path):
    model = create_model(tmp_path, "GitForCausalLM", vision_config=VISION, **TEXT).train()
    inputs = {"input_ids": torch.randint(3, 99, (2, 30)), "pixel_values": torch.rand(2, 3, 32, 32)}
    _, _, macs = measure_run(
        model, inputs, lambda: model(**inputs, labels=inputs["input_ids"]).loss.backward()
    )
    result = vgganalyze.memory(tmp_path, train=True, batch=2, tokens=30, device="cpu")
    assert result.to_dict()["macs"] == macs


def test_speech_encoder_decoder_takes_the_input_of_its_encoder(tmp_path):
    encoder = SIZES | {"model_type": "wav2vec2", "conv_dim": [8] * 7}
    decoder = TEXT | {"model_type": "bert", "is_decoder": True, "add_cross_attention": True}
    model = create_model(tmp_path, "SpeechEncoderDecoderModel", encoder=encoder, decoder=decoder)
    inputs = {"inputs": torch.rand(1, 160_000), "decoder_input_ids": torch.full((1, 9), 5)}
    with torch.no_grad():
        macs = measure_run(model, inputs, lambda: model(**inputs))[2]
    assert vgganalyze.analyze(tmp_path, tokens=9).totals.macs == macs
    assert vgganalyze.analyze(tmp_path, tokens=9, inputs="1x160000").totals.macs == macs


def create_any_resolution_case(name, directory):
    """Two images of 32×48 pixels, whose 4×6 patches are merged into 6 tokens."""
    ids = torch.randint(10, 99, (2, 30))
    ids[:, 3:9] = 7
    if name == "mistral3":
        values = {"vision_config": VISION | {"image_size": 64}, "image_token_index": 7}
        model = create_model(
            directory, "Mistral3ForConditionalGeneration", text_config=dict(TEXT), **values
        )
        sizes = torch.tensor([[32, 48]] * 2)
        return model, {
            "input_ids": ids,
            "pixel_values": torch.rand(2, 3, 32, 48),
            "image_sizes": sizes,
        }
    model = create_model(
        directory,
        "Qwen2VLForConditionalGeneration",
        text_config=TEXT
        | {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]}},
        vision_config={
            "depth": 1,
            "embed_dim": 16,
            "hidden_size": 32,
            "num_heads": 2,
            "patch_size": 8,
        },
        image_token_id=7,
    )
    return model, {
        "input_ids": ids,
        "pixel_values": torch.rand(2 * 4 * 6, 3 * 2 * 8 * 8),
        "image_grid_thw": torch.tensor([[1, 4, 6]] * 2),
        "mm_token_type_ids": (ids == 7).long(),
    }


@pytest.mark.parametrize("name", ["qwen2_vl", "mistral3"])
def test_size_sets_the_grid_of_a_model_of_any_resolution(name, tmp_path):
    model, inputs = create_any_resolution_case(name, tmp_path)
    options = {"size": (32, 48), "batch": 2, "tokens": 30}
    with torch.no_grad():
        macs = measure_run(model, inputs, lambda: model(**inputs))[2]
    assert vgganalyze.analyze(tmp_path, **options).totals.macs == macs
    lengths = {"max_new_tokens": 6, "min_new_tokens": 6, "suppress_tokens": [7]}
    macs = measure_run(model, inputs, lambda: model.generate(**inputs, **lengths))[2]
    assert (
        vgganalyze.memory(tmp_path, new_tokens=6, device="cpu", **options).to_dict()["macs"] == macs
    )
    with pytest.raises(vgganalyze.InputError, match="multiples of 16, not 40×40"):
        vgganalyze.analyze(tmp_path, size=40)
