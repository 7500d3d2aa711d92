"""The AISHELL Conformer in both toolkits: 12 x 256, FF 2048, 6 decoder layers, 4,233 tokens, 46 M weights.

The peer is ESPnet 202611 or later:

    pip install --no-deps --ignore-requires-python "espnet>=202611" typeguard humanfriendly \\
        torch_complex configargparse opt_einsum librosa editdistance kaldiio
"""

from asrkit.models.model import Model

TOKENS = 4233
ENCODER = {"dim": 256, "layers": 12, "heads": 4, "ff": 2048, "kernel": 15, "channels": 256}
DECODER = {"layers": 6, "heads": 4, "ff": 2048}


def millions(*modules):
    return sum(weight.numel() for module in modules for weight in module.parameters()) / 1e6


def asrkit_model():
    config = {
        "frontend": {"type": "log_mel"},
        "encoder": {"type": "conformer", **ENCODER},
        "heads": {"ctc": {"weight": 0.3}, "attention": {"weight": 0.7, **DECODER}},
    }
    return Model(config, TOKENS)


def espnet_parts():
    """The encoder, the decoder and the CTC head."""
    from espnet2.asr.ctc import CTC
    from espnet2.asr.decoder.transformer_decoder import TransformerDecoder
    from espnet2.asr.encoder.conformer_encoder import ConformerEncoder

    encoder = ConformerEncoder(
        80,
        output_size=256,
        attention_heads=4,
        linear_units=2048,
        num_blocks=12,
        macaron_style=True,
        rel_pos_type="latest",
        cnn_module_kernel=15,
    )
    decoder = TransformerDecoder(TOKENS, 256, attention_heads=4, linear_units=2048, num_blocks=6)
    return encoder, decoder, CTC(TOKENS, 256)
