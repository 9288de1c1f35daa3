"""The two convolutional backbones of Hong & Liu. Each maps (batch, channels, mels, frames) to a feature map."""

from collections.abc import Callable

from torch import Tensor, nn

_VGG_BLOCK_CHANNELS = (64, 128, 256, 512)
_CRNN_CHANNELS = 256
_CRNN_FREQUENCY_POOL_SIZES = (5, 4, 2)


class Vgg(nn.Sequential):
    """Table 1: four blocks, each of two 3x3 convolutions and a 2x2 max pool."""

    def __init__(self, in_channels: int) -> None:
        layers: list[nn.Module] = []
        for out_channels in _VGG_BLOCK_CHANNELS:
            layers += _create_conv_layers(in_channels, out_channels, kernel_size=3)
            layers += _create_conv_layers(out_channels, out_channels, kernel_size=3)
            layers.append(nn.MaxPool2d(2, ceil_mode=True))
            in_channels = out_channels
        super().__init__(*layers)


class Crnn(nn.Module):
    """Table 2: three 5x5 convolutions, then a two-layer bidirectional GRU with a residual connection.

    The table's sizes are inconsistent. Here the pools act on frequency only (40, 8, 2, 1 bands), and the GRU has
    128 units in each direction.
    """

    def __init__(self, in_channels: int) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for pool_size in _CRNN_FREQUENCY_POOL_SIZES:
            layers += _create_conv_layers(in_channels, _CRNN_CHANNELS, kernel_size=5)
            layers.append(nn.MaxPool2d((pool_size, 1), ceil_mode=True))
            in_channels = _CRNN_CHANNELS
        self.convolutions = nn.Sequential(*layers)
        self.gru = nn.GRU(
            input_size=_CRNN_CHANNELS,
            hidden_size=_CRNN_CHANNELS // 2,
            num_layers=2,
            dropout=0.2,
            bidirectional=True,
            batch_first=True,
        )

    def forward(self, features: Tensor) -> Tensor:
        """Return a feature map with one band, (batch, 256, 1, frames)."""
        sequence = self.convolutions(features).mean(dim=2).transpose(1, 2)
        gru_output, _ = self.gru(sequence)
        return (sequence + gru_output).transpose(1, 2).unsqueeze(2)


def _create_conv_layers(in_channels: int, out_channels: int, kernel_size: int) -> list[nn.Module]:
    """Return a convolution that preserves the input size, followed by batch norm and ReLU."""
    return [
        nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2),
        nn.BatchNorm2d(out_channels),
        nn.ReLU(inplace=True),
    ]


# The values of `Recipe.backbone` that are not timm names. Each constructor takes the number of input channels.
BACKBONES: dict[str, Callable[[int], nn.Module]] = {"freesound-vgg": Vgg, "freesound-crnn": Crnn}
