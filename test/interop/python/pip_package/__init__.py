"""Uses the pip package as trainers do. Its parts share one process, since importing the frameworks is slow."""

from .client import *  # noqa: F403
from .deltas import *  # noqa: F403
from .episodes import *  # noqa: F403
from .probes import *  # noqa: F403
from .pushes import *  # noqa: F403
from .replay_models import *  # noqa: F403
from .replay_training import *  # noqa: F403
from .takes import *  # noqa: F403
from .teachers import *  # noqa: F403
from .trl_async import *  # noqa: F403
from .trl_trainers import *  # noqa: F403
from .verl_plugin import *  # noqa: F403
