"""What every network has: training, fine-tuning and inference need no more of it."""

from pkgutil import resolve_name

from torch import nn

from autoseg.networks.architectures import architecture
from autoseg.networks.blocks import LEAK, ResidualBlock
from autoseg.networks.norm import use_batch_norm
from autoseg.plans.network import Network


class Backbone(nn.Module):
    """Called on (batch, channel, *patch) and a number of levels, it gives up to so many logits, finest first.

    Its outputs are the layers named `seg_layers`.
    """

    def first_kernels(self) -> list[str]:
        """Returns the names of the kernels that see the image."""
        return [next(name for name, parameter in self.named_parameters() if parameter.ndim > 1)]

    def hidden_kernels(self) -> list[str]:
        kernels = [name for name, p in self.named_parameters() if p.ndim > 1 and "seg_layers" not in name]
        return [name for name in kernels if name not in self.first_kernels()]

    def initialise(self, foreground_logit: float, *, background_first: bool) -> None:
        """Applies He's initialisation, with residual branches that start at zero."""
        for name, parameter in self.named_parameters():
            if parameter.ndim > 1:
                nn.init.kaiming_normal_(parameter, a=LEAK)
            elif name.endswith("bias"):
                nn.init.zeros_(parameter)
        for module in self.modules():
            if isinstance(module, ResidualBlock):
                nn.init.zeros_(module.conv2.norm.weight)
        for bias in self._output_biases():
            bias.detach()[1 if background_first else 0 :] = foreground_logit

    def raise_background(self, logit: float) -> None:
        for bias in self._output_biases():
            bias.detach()[0] += logit

    def _output_biases(self) -> list[nn.Parameter]:
        return [p for name, p in self.named_parameters() if "seg_layers" in name and name.endswith("bias")]


def backbone(spec: Network, inputs: int, outputs: int) -> Backbone:
    network = resolve_name(architecture(spec.name).backbone)(spec, inputs, outputs)
    if spec.norm == "batch":
        use_batch_norm(network, spec.ndim)
    return network
