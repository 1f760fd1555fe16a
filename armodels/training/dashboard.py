"""The W&B dashboard, as code. `armodels dashboard` saves it to a project."""

from typing import Any

from armodels.core.errors import UserError

CURVES = {
    "Loss": ["train/loss", "val/loss"],
    "Held-out likelihood": ["val/bits_per_byte", "val/bits_per_dim", "val/bits_per_sample", "val/bits_per_code"],
    "Optimiser": ["lr", "gradient_norm", "tokens_per_second"],
    "VQ-VAE": ["val/psnr", "val/codes_used", "val/code_perplexity"],
}
MEDIA = {
    "Samples": ["samples/text", "samples/images", "samples/audio", "samples/spectrogram"],
    "Reconstructions": ["reconstructions/images", "reconstructions/audio", "reconstructions/spectrogram"],
}


def workspace(entity: str, project: str) -> Any:
    """Building it needs no network."""
    try:
        import wandb_workspaces.reports.v2 as panels
        from wandb_workspaces import workspaces
    except ImportError:
        raise UserError("The dashboard needs the wandb-workspaces package: pip install wandb-workspaces") from None
    sections: dict[str, list[Any]] = {
        title: [panels.LinePlot(title=name, x="step", y=[name]) for name in names] for title, names in CURVES.items()
    }
    sections |= {title: [panels.MediaBrowser(media_keys=[name]) for name in names] for title, names in MEDIA.items()}
    return workspaces.Workspace(
        entity=entity,
        project=project,
        name="armodels",
        sections=[workspaces.Section(name=title, panels=shown, is_open=True) for title, shown in sections.items()],
    )
