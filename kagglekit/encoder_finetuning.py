"""The network of the `finetune` recipe: a `transformers` encoder, from waveforms, with a linear classifier."""

from torch import Tensor, nn

from .encoder_runtimes import ResolvedEncoder, load_transformers_encoder
from .encoder_transformers import create_transformers_encoder
from .recipes import Recipe

_LAYER_LIST_NAMES = ("layers", "layer")


class EncoderTagger(nn.Module):
    """Maps waveforms, (batch, 1, 1, samples), to logits. Its weights are random until a state is loaded."""

    def __init__(self, recipe: Recipe, class_count: int, initial_bias: float) -> None:
        super().__init__()
        (config,) = recipe.encoder_configs
        self.pretrained = create_transformers_encoder(config.settings, state=None)
        self.dropout = nn.Dropout(recipe.dropout)
        self.classifier = nn.Linear(config.block_sizes[0], class_count)
        nn.init.constant_(self.classifier.bias, initial_bias)
        if recipe.frozen_layers:
            _freeze_layers(self.pretrained.model, recipe.frozen_layers, config.name)
        self.train()

    def compute_embeddings(self, windows: Tensor) -> Tensor:
        """Return the encoder's embeddings."""
        return self.pretrained(windows.flatten(1)).embedding

    def forward(self, windows: Tensor) -> Tensor:
        return self.classifier(self.dropout(self.compute_embeddings(windows)))


def _freeze_layers(model: nn.Module, layer_count: int, encoder_name: str) -> None:
    """Freeze the first `layer_count` layers, and everything that is declared before them."""
    layers = next(
        module
        for name, module in model.named_modules()
        if isinstance(module, nn.ModuleList) and name.rpartition(".")[2] in _LAYER_LIST_NAMES
        if "pos_conv" not in name
    )
    if layer_count > len(layers):
        raise ValueError(f"frozen_layers={layer_count} exceeds the {len(layers)} layers of {encoder_name}. Lower it.")
    *_, last_frozen = layers[layer_count - 1].parameters()
    for parameter in model.parameters():
        parameter.requires_grad_(False)
        if parameter is last_frozen:
            break


def load_encoder_state(encoder: ResolvedEncoder) -> dict[str, Tensor]:
    """Return the pretrained weights under the names that they have in an `EncoderTagger`."""
    return load_transformers_encoder(encoder.config.settings, encoder.read_content()).state_dict(prefix="pretrained.")
