"""Moves arrays between processes, with the interface of `jax.experimental.transfer`.

    server = transfer.start_transfer_server(jax.devices()[0].client)
    server.await_pull(7, weights)                          # in one process
    weights = server.connect(address).pull(7, structs)     # in another

See docs/transfer.md.
"""

from pocketpod.transfer.server import TransferConnection, TransferServer, start_transfer_server

__all__ = ["TransferConnection", "TransferServer", "start_transfer_server"]
