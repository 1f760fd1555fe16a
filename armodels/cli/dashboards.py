"""Save armodels' dashboard to a W&B project. This uploads the layout, and nothing else.

python -m armodels.dashboard entity=my-team project=armodels
"""

from armodels.cli.command import simple_command
from armodels.core.options import Options
from armodels.training.dashboard import workspace
from armodels.training.tracking import log_in


class DashboardCommand(Options):
    entity: str
    """Your W&B user or team."""
    project: str = "armodels"


def save(options: DashboardCommand) -> None:
    view = workspace(options.entity, options.project)
    log_in()
    print(view.save().url)


def main() -> None:
    simple_command(DashboardCommand, __doc__, save)
