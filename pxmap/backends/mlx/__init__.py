"""MLX. The names that make up the backend are listed in `protocol.py`."""

from pxmap.backends.mlx.arrays import *  # noqa: F403
from pxmap.backends.mlx.autodiff import *  # noqa: F403
from pxmap.backends.mlx.modules import Weights as weights  # noqa: F401
from pxmap.backends.mlx.optimizers import Stepper as stepper  # noqa: F401
from pxmap.backends.mlx.optimizers import reach  # noqa: F401
