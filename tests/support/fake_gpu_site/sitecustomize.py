"""Python runs this at its start where `fake_gpu.install` has put this directory on the path."""

from tests.support import fake_gpu

fake_gpu.install_in_child()
