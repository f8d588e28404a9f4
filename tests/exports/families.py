"""Small PyTorch models of well-known families, with random weights, and their ONNX exports."""

from functools import cache

import numpy as np
import torch
import transformers as hf

WIDTHS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
VOCABULARY = 97


class Recurrent(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = torch.nn.LSTM(6, 10, num_layers=2, batch_first=True, bidirectional=True)
        self.head = torch.nn.Linear(20, 3)

    def forward(self, frames):
        return (self.head(self.lstm(frames)[0]),)


class FirstOutput(torch.nn.Module):
    """Takes positional inputs and returns one tensor, as the exporters want."""

    def __init__(self, model, names):
        super().__init__()
        self.model = model
        self.names = names

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs, strict=True)))[0]


def tokens(*more):
    rng = np.random.default_rng(0)
    feeds = []
    for batch, length in [(2, 7), (3, 11)]:
        mask = np.ones((batch, length), np.int64)
        mask[-1, -2:] = 0
        feed = {"input_ids": rng.integers(1, VOCABULARY, (batch, length)), "attention_mask": mask}
        feeds.append(feed | {name: rng.integers(1, VOCABULARY, (batch, length - 2)) for name in more})
    return feeds


def floats(name, *shapes):
    rng = np.random.default_rng(0)
    return [{name: rng.standard_normal(shape, dtype=np.float32)} for shape in shapes]


def images(side=32, other=None):
    return floats("pixel_values", (2, 3, side, side), (3, 3, other or side, other or side))


def bert():
    return hf.BertModel(hf.BertConfig(vocab_size=VOCABULARY, **WIDTHS), add_pooling_layer=False), tokens()


def gpt2():
    config = hf.GPT2Config(vocab_size=VOCABULARY, n_embd=32, n_layer=2, n_head=4, n_positions=32, use_cache=False)
    return hf.GPT2LMHeadModel(config), tokens()


def llama():
    config = hf.LlamaConfig(vocab_size=VOCABULARY, num_key_value_heads=2, use_cache=False, **WIDTHS)
    return hf.LlamaForCausalLM(config), tokens()


def t5():
    config = hf.T5Config(vocab_size=VOCABULARY, d_model=32, d_kv=8, d_ff=48, num_layers=2, num_heads=4, use_cache=False)
    config._attn_implementation = "eager"  # The dynamo exporter fails on the default.
    return hf.T5ForConditionalGeneration(config), tokens("decoder_input_ids")


def deberta():
    config = hf.DebertaV2Config(
        vocab_size=VOCABULARY,
        relative_attention=True,
        position_buckets=8,
        max_position_embeddings=32,
        pos_att_type=["p2c", "c2p"],
        **WIDTHS,
    )
    return hf.DebertaV2Model(config), tokens()


def vit():
    return hf.ViTForImageClassification(hf.ViTConfig(image_size=32, patch_size=8, num_labels=5, **WIDTHS)), images()


def swin():
    config = hf.SwinConfig(image_size=32, patch_size=2, embed_dim=8, depths=[2, 2], num_heads=[2, 4], window_size=4)
    config._attn_implementation = "eager"  # The dynamo exporter fails on the default.
    return hf.SwinForImageClassification(config), images()


def whisper():
    config = hf.WhisperConfig(
        d_model=24,
        num_mel_bins=8,
        encoder_layers=2,
        encoder_attention_heads=4,
        encoder_ffn_dim=40,
        max_source_positions=10,
    )
    encoder = hf.models.whisper.modeling_whisper.WhisperEncoder(config)
    return encoder, floats("input_features", (2, 8, 20), (3, 8, 20))


def resnet():
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 2], num_labels=5)
    return hf.ResNetForImageClassification(config), images(32, 48)


def mobilenet():
    config = hf.MobileNetV2Config(depth_multiplier=0.25, image_size=32, num_labels=5, finegrained_output=False)
    return hf.MobileNetV2ForImageClassification(config), images()


def convnext():
    config = hf.ConvNextConfig(num_stages=2, hidden_sizes=[8, 16], depths=[1, 2], num_labels=5)
    return hf.ConvNextForImageClassification(config), images(32, 48)


def lstm():
    return Recurrent(), floats("frames", (2, 5, 6), (3, 8, 6))


FAMILIES = {
    build.__name__: build
    for build in (bert, gpt2, llama, t5, deberta, vit, swin, whisper, resnet, mobilenet, convnext, lstm)
}

SEQUENCE_FAMILIES = ("bert", "gpt2", "llama", "t5", "deberta", "lstm")  # Their sizes are (batch, length).
LENGTH = 12


def build(family):
    """Return the family's module and feeds at two sizes. No two weights are equal, and signals keep their scale."""
    torch.manual_seed(0)
    model, feeds = FAMILIES[family]()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.dim() > 1:
                weight.normal_(0, weight[0].numel() ** -0.5)
            else:
                weight.normal_(0 if "bias" in name else 1, 0.1)
        for name, statistic in model.named_buffers():
            if "running_" in name:
                statistic.add_(torch.rand_like(statistic) * 0.2)
    return FirstOutput(model, list(feeds[0])).eval(), feeds


def export(module, feeds, path, *, dynamo):
    """Export without the exporter's own folding. Axes on which the feeds differ become dynamic."""
    first, second = feeds
    labels = {}
    axes = {
        name: {
            axis: labels.setdefault(sizes if axis < 2 else (sizes, axis), f"n{len(labels)}")
            for axis, sizes in enumerate(zip(first[name].shape, second[name].shape, strict=True))
            if sizes[0] != sizes[1]
        }
        for name in first
    }
    if dynamo:
        options = {"dynamic_shapes": (tuple(axes.values()),), "optimize": False, "external_data": False}
    else:
        options = {"dynamic_axes": axes, "do_constant_folding": False}
    inputs = tuple(torch.from_numpy(array) for array in first.values())
    names = {"input_names": list(first), "output_names": ["result"]}
    torch.onnx.export(module, inputs, str(path), opset_version=18, dynamo=dynamo, verbose=False, **names, **options)


@cache
def _shared(family):
    return build(family)


def sizes_at(family, batch):
    """Return the sizes of a family at a batch and at the usual length."""
    return (batch, LENGTH) if family in SEQUENCE_FAMILIES else (batch,)


def inputs_at(family, sizes):
    """Return inputs at (batch,) or (batch, length). No two examples are alike, and masks differ by row."""
    rng = np.random.default_rng(sizes)
    template = _shared(family)[1][0]
    feed = {}
    for name, array in template.items():
        shape = [*sizes, *array.shape[len(sizes) :]]
        if name == "decoder_input_ids":
            shape[1] -= 2
        if name == "attention_mask":
            lengths = shape[1] - np.arange(1, shape[0] + 1) % shape[1]
            feed[name] = (np.arange(shape[1]) < lengths[:, None]).astype(np.int64)
        elif array.dtype.kind == "i":
            feed[name] = rng.integers(1, VOCABULARY, shape)
        else:
            feed[name] = rng.standard_normal(shape, dtype=np.float32)
    return feed


def expected(family, feed):
    """Return PyTorch's output."""
    module, _ = _shared(family)
    with torch.no_grad():
        return module.eval()(*map(torch.from_numpy, feed.values())).numpy()


def export_static(family, sizes, path, *, dynamo):
    """Export at fixed sizes, with the exporter's own folding, as users have it."""
    _export_folded(family, inputs_at(family, sizes), path, dynamo=dynamo)


def export_dynamic(family, path, *, dynamo):
    """Export as `export_static` does, but with a dynamic batch."""
    feed = inputs_at(family, sizes_at(family, 2))
    axes = {name: {0: "batch"} for name in feed}
    options = {"dynamic_shapes": (tuple(axes.values()),)} if dynamo else {"dynamic_axes": axes}
    _export_folded(family, feed, path, dynamo=dynamo, **options)


def _export_folded(family, feed, path, **options):
    module, _ = _shared(family)
    inputs = tuple(map(torch.from_numpy, feed.values()))
    names = {"input_names": list(feed), "output_names": ["result"]}
    torch.onnx.export(
        module.eval(), inputs, str(path), opset_version=18, external_data=False, verbose=False, **names, **options
    )
