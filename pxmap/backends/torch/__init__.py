"""PyTorch. The names that make up the backend are listed in `protocol.py`."""

from pxmap.backends.torch.arrays import *  # noqa: F403
from pxmap.backends.torch.autodiff import *  # noqa: F403
from pxmap.backends.torch.fusing import reach, stepper  # noqa: F401
from pxmap.backends.torch.modules import Weights as weights  # noqa: F401
from pxmap.backends.torch.saving import signal, unsaved  # noqa: F401
