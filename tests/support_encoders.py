"""Small encoders with random weights: `transformers` checkpoints, and generated ONNX and TFLite files."""

import numpy as np
import pytest
import torch

RATE = 8000
FRAME_SAMPLES = 100
BAND_COUNT = 50
BASIS = np.cos(np.outer(np.arange(FRAME_SAMPLES) + 0.5, 2 * np.arange(BAND_COUNT) + 1) * np.pi / FRAME_SAMPLES)
BASIS = (BASIS * np.hanning(FRAME_SAMPLES)[:, None]).astype("float32")
CLASS_NAMES = ["Low band", "high_band", "Other"]
CLASSIFIER = np.random.default_rng(0).standard_normal((BAND_COUNT, len(CLASS_NAMES))).astype("float32") / 10
FAMILIES = ("whisper", "ast", "clap", "wav2vec2")


def compute_graph_outputs(waveform):
    """Return the embedding and the logits that the generated files compute."""
    embedding = np.sqrt(np.abs(waveform.reshape(-1, FRAME_SAMPLES) @ BASIS)).mean(axis=0)
    return embedding, embedding @ CLASSIFIER - 1


def write_onnx(path, sample_count=RATE, outputs=("embedding", "label"), batch_shape=("batch",), sample_rate=RATE):
    """Write a graph that has the input and output names of Perch v2."""
    onnx = pytest.importorskip("onnx")
    pytest.importorskip("onnxruntime")
    make_node = onnx.helper.make_node
    nodes = [
        make_node("Reshape", ["inputs", "shape"], ["frames"]),
        make_node("MatMul", ["frames", "basis"], ["spectrogram"]),
        make_node("Abs", ["spectrogram"], ["magnitudes"]),
        make_node("Sqrt", ["magnitudes"], ["spatial_embedding"]),
        make_node("ReduceMean", ["spatial_embedding"], ["embedding"], axes=[1], keepdims=0),
        make_node("Gemm", ["embedding", "classifier", "bias"], ["label"]),
        make_node("Sigmoid", ["label"], ["probabilities"]),
    ]
    arrays = {
        "shape": np.array([-1, sample_count // FRAME_SAMPLES, FRAME_SAMPLES]),
        "basis": BASIS,
        "classifier": CLASSIFIER,
        "bias": np.full(len(CLASS_NAMES), -1, "float32"),
    }
    graph = onnx.helper.make_graph(
        nodes,
        "encoder",
        [onnx.helper.make_tensor_value_info("inputs", onnx.TensorProto.FLOAT, [*batch_shape, sample_count])],
        [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in outputs],
        [onnx.numpy_helper.from_array(array, name) for name, array in arrays.items()],
    )
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 17)], ir_version=9)
    if sample_rate:
        onnx.helper.set_model_props(model, {"sample_rate": str(sample_rate)})
    onnx.save(model, path)
    return path


def write_tflite(path):
    """Write the same network with no batch axis, and with probabilities as its only output."""
    schema = pytest.importorskip("ai_edge_litert.schema_py_generated")
    import flatbuffers

    model = schema.ModelT()
    model.version = 3
    model.buffers = [schema.BufferT()]
    model.operatorCodes = []
    graph = schema.SubGraphT()
    graph.tensors = []
    graph.operators = []

    def add_tensor(name, shape, values=None):
        tensor = schema.TensorT()
        tensor.name = name
        tensor.shape = list(shape)
        if values is not None:
            tensor.type = schema.TensorType.INT32 if values.dtype == "int32" else schema.TensorType.FLOAT32
            tensor.buffer = len(model.buffers)
            model.buffers.append(schema.BufferT())
            model.buffers[-1].data = np.frombuffer(values.tobytes(), "uint8")
        graph.tensors.append(tensor)
        return len(graph.tensors) - 1

    def add_operator(operator_name, source, constants, name, shape):
        code = schema.OperatorCodeT()
        code.builtinCode = code.deprecatedBuiltinCode = getattr(schema.BuiltinOperator, operator_name)
        operator = schema.OperatorT()
        operator.opcodeIndex = len(model.operatorCodes)
        constant_indices = [add_tensor(f"{name}/{index}", item.shape, item) for index, item in enumerate(constants)]
        operator.inputs = [source, *constant_indices]
        operator.outputs = [add_tensor(name, shape)]
        model.operatorCodes.append(code)
        graph.operators.append(operator)
        return operator.outputs[0]

    frame_count = RATE // FRAME_SAMPLES
    band_shape = (frame_count, BAND_COUNT)
    score_shape = (1, len(CLASS_NAMES))
    graph.inputs = [add_tensor("waveform", [RATE])]
    tensor = add_operator("FULLY_CONNECTED", 0, [BASIS.T, np.zeros(BAND_COUNT, "float32")], "bands", band_shape)
    tensor = add_operator("ABS", tensor, [], "magnitudes", band_shape)
    tensor = add_operator("SQRT", tensor, [], "roots", band_shape)
    tensor = add_operator("MEAN", tensor, [np.zeros(1, "int32")], "pooled", [BAND_COUNT])
    tensor = add_operator("FULLY_CONNECTED", tensor, [CLASSIFIER.T, -np.ones(3, "float32")], "logits", score_shape)
    graph.outputs = [add_operator("LOGISTIC", tensor, [], "scores", score_shape)]
    model.subgraphs = [graph]
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    path.write_bytes(builder.Output())
    return path


def write_checkpoint(directory, family):
    """Save a model with the heads that its published checkpoints have. Return it, and its feature extractor."""
    library = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        if family == "whisper":
            config = library.WhisperConfig(
                d_model=12, encoder_layers=2, decoder_layers=1, encoder_ffn_dim=16, decoder_ffn_dim=4, init_std=0.1
            )
            model = library.WhisperForConditionalGeneration(config)
            preprocessor = library.WhisperFeatureExtractor()
        elif family == "ast":
            config = library.ASTConfig(**sizes, max_length=100, id2label=dict(enumerate(CLASS_NAMES)))
            model = library.ASTForAudioClassification(config)
            preprocessor = library.ASTFeatureExtractor(max_length=100)
        elif family == "clap":
            audio = {"patch_embeds_hidden_size": 4, "hidden_size": 32, "depths": [1] * 4}
            audio["num_attention_heads"] = [1] * 4
            model = library.ClapModel(library.ClapConfig(text_config=sizes, audio_config=audio, projection_dim=8))
            preprocessor = library.ClapFeatureExtractor(truncation="rand_trunc")
        else:
            model = library.Wav2Vec2ForCTC(library.Wav2Vec2Config(**sizes, conv_dim=[8] * 7))
            preprocessor = library.Wav2Vec2FeatureExtractor()
    model.save_pretrained(directory)
    preprocessor.save_pretrained(directory)
    return model.eval(), preprocessor
