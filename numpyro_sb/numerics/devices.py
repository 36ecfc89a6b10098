"""The sizes that suit each kind of device."""

from typing import NamedTuple

import jax


class DeviceProfile(NamedTuple):
    """A CPU is fastest on blocks that fit its cache, and an accelerator on blocks that fill it."""

    max_block_rows: int
    max_block_entries: int  # Of the largest intermediate array of one block.
    max_sweep_rows: int  # Of a block of the streamed IPF kernel.
    max_stored_entries: int  # A larger IPF kernel is recomputed in blocks at every sweep.
    max_host_entries: int  # NumPy solves a smaller IPF problem before JAX could compile it.
    batch_size: int  # Examples in one training update.


CPU = DeviceProfile(128, 2**24, 16, 2**23, 2**23, 256)
ACCELERATOR = DeviceProfile(2**16, 2**26, 2**16, 2**27, 2**21, 2048)


def get_device_profile() -> DeviceProfile:
    """The profile of JAX's default device."""
    device = jax.config.jax_default_device or jax.default_backend()
    return CPU if getattr(device, "platform", device) == "cpu" else ACCELERATOR
