"""Real architectures at a tiny size. Each function gives a model, and a maker of its inputs."""

import torch
from L0.amp_export.graphs import OnnxFile, assert_matches
from L0.amp_helpers import HALF
from torch import nn

from apex import amp


class Applied(nn.Module):
    def __init__(self, model, call):
        super().__init__()
        self.model, self.call = model, call

    def forward(self, *inputs):
        return self.call(self.model, *inputs).float()


def _transformer(kind, attention="sdpa", **sizes):
    import transformers

    config = transformers.AutoConfig.for_model(kind, vocab_size=32, use_cache=False, **sizes)
    return transformers.AutoModel.from_config(config, attn_implementation=attention)


def _text():
    mask = torch.ones(2, 4, dtype=torch.int64)
    mask[1, -2:] = 0
    return torch.randint(32, (2, 4)), mask


def _encode(model, ids, mask):
    return model(input_ids=ids, attention_mask=mask)[0]


def _images():
    return (torch.randn(1, 3, 32, 32),)


def _sequences():
    return (torch.randn(2, 4, 16),)


SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}


def bert():
    return Applied(_transformer("bert", **SIZES), _encode), _text


def gpt2():
    return Applied(_transformer("gpt2", n_embd=16, n_layer=1, n_head=2), _encode), _text


def llama():
    return Applied(_transformer("llama", num_key_value_heads=1, **SIZES), _encode), _text


def t5():
    def translate(model, ids, mask):
        return model(input_ids=ids, attention_mask=mask, decoder_input_ids=ids)[0]

    model = _transformer("t5", "eager", d_model=16, d_kv=8, d_ff=32, num_layers=1, num_heads=2)
    return Applied(model, translate), _text


def vit():
    model = _transformer("vit", image_size=32, patch_size=8, **SIZES)
    return Applied(model, lambda model, x: model(x)[0]), _images


def whisper():
    sizes = {"d_model": 16, "num_mel_bins": 8, "max_source_positions": 6, "pad_token_id": 0}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 32}
    model = Applied(
        _transformer("whisper", **sizes),
        lambda m, x, ids: m(x, decoder_input_ids=ids, decoder_attention_mask=ids >= 0)[0],
    )
    return model, lambda: (torch.randn(2, 8, 12), _text()[0])


def resnet():
    from torchvision.models.resnet import BasicBlock, ResNet

    return Applied(ResNet(BasicBlock, [1, 1, 1, 1], 4), nn.Module.__call__), _images


def segmenter():
    from torchvision.models.segmentation import lraspp_mobilenet_v3_large

    model = lraspp_mobilenet_v3_large(weights_backbone=None, num_classes=3)
    return Applied(model, lambda model, x: model(x)["out"]), _images


def detector():
    from torchvision.models.detection import FasterRCNN
    from torchvision.models.detection.anchor_utils import AnchorGenerator
    from torchvision.ops import FrozenBatchNorm2d, MultiScaleRoIAlign

    backbone = nn.Sequential(nn.Conv2d(3, 8, 8, 8), FrozenBatchNorm2d(8), nn.ReLU())
    backbone.out_channels = 8
    parts = {"rpn_anchor_generator": AnchorGenerator(((16,),), ((1.0,),)), "min_size": 32, "max_size": 32}
    model = FasterRCNN(backbone, 2, box_roi_pool=MultiScaleRoIAlign(["0"], 2, 2), **parts)
    return Applied(model, lambda model, x: model([x[0]])[0]["scores"].amax(0)), _images


def lstm(kind=nn.LSTM):
    layers = nn.Sequential(nn.Linear(16, 8), kind(8, 8, 2, batch_first=True, bidirectional=True))
    return Applied(layers, lambda model, x: model(x)[0]), _sequences


def gru():
    return lstm(nn.GRU)


def encoder():
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    return Applied(nn.TransformerEncoder(layer, 2), nn.Module.__call__), _sequences


def self_attention():
    def attend(model, x):
        return model(x, x, x, key_padding_mask=x[..., 0] > 1)[0]

    return Applied(nn.MultiheadAttention(16, 2, batch_first=True), attend), _sequences


ALL = [bert, gpt2, llama, t5, vit, whisper, resnet, segmenter, detector, lstm, gru, encoder, self_attention]


def assert_exports(architecture, level, dynamo):
    """To a valid file that has every product in 16 bits, and gives float32's values on a new input."""
    model, make_inputs = architecture()
    example, new = make_inputs(), make_inputs()
    expected = model.eval()(*new)
    amp.initialize(model, opt_level=level, verbosity=0)
    with amp.export_mode():
        file = OnnxFile.of(model, *example, dynamo=dynamo)
    assert set(file.product_dtypes.values()) == {HALF[level]}
    assert_matches(file(*new), expected, HALF[level])
