"""Losses that compare what two signals look or sound like, where squared error alone would blur or muffle."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from armodels.core.errors import UserError

FEATURE_NETWORK = "timm/resnet18.a1_in1k"
SMALLEST_SIDE = 64  # the network quarters an image at once, so smaller ones are enlarged first


def feature_network() -> nn.Module:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError
    from safetensors.torch import load_file
    from torchvision.models import resnet18

    try:
        weights = hf_hub_download(FEATURE_NETWORK, "model.safetensors")
    except (OSError, EntryNotFoundError):
        raise UserError(
            f"The perceptual loss needs {FEATURE_NETWORK} from Hugging Face, which didn't download."
        ) from None
    network = resnet18()
    network.load_state_dict(load_file(weights))
    return network


class PerceptualLoss(nn.Module):
    """The distance between unit-length ResNet features (Zhang et al., 2018, without the learned weights)."""

    def __init__(self) -> None:
        super().__init__()
        stem, (first, second) = (parts := list(feature_network().children()))[:3], parts[4:6]
        self.stages = nn.ModuleList([nn.Sequential(*stem), nn.Sequential(parts[3], first), second])
        self.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> "PerceptualLoss":
        return super().train(False)  # its batch norms must keep their statistics

    def forward(self, copy: Tensor, original: Tensor) -> Tensor:
        """(batch,) for images in -1..1."""
        copy, original = self._prepared(copy), self._prepared(original)
        distance = copy.new_zeros(len(copy))
        for stage in self.stages:
            copy, original = stage(copy), stage(original)
            difference = F.normalize(copy.float(), eps=1e-3) - F.normalize(original.float(), eps=1e-3)
            distance = distance + difference.square().sum(1).mean((1, 2))
        return distance

    def _prepared(self, images: Tensor) -> Tensor:
        if (zoom := SMALLEST_SIDE // min(images.shape[2:])) > 1:
            images = F.interpolate(images, scale_factor=zoom, mode="bilinear")
        mean, deviation = images.new_tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[:, :, None, None]
        return ((images + 1) / 2 - mean) / deviation


def spectral_loss(copy: Tensor, original: Tensor) -> Tensor:
    """Squared differences of root magnitudes at three window sizes, summed over (batch, samples)."""
    loss = copy.new_zeros(())
    for size in (64, 256, 512):
        window = torch.hann_window(size, device=copy.device)
        spectra = torch.stft(
            torch.cat([copy, original]), size, size // 4, window=window, pad_mode="constant", return_complex=True
        )
        ours, theirs = ((torch.view_as_real(spectra).square().sum(-1) / size + 1e-8) ** 0.25).chunk(2)
        loss = loss + (ours - theirs).square().sum()
    return loss
