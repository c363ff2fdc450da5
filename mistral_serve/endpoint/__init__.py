"""A model that runs elsewhere. Begin at `base.Endpoint`. Nothing here needs the engine's libraries."""

from mistral_serve.endpoint.address import Address
from mistral_serve.endpoint.base import Endpoint
from mistral_serve.endpoint.connection import Connection
from mistral_serve.endpoint.deployment import Deployment
from mistral_serve.endpoint.failures import Failure, Unavailable
from mistral_serve.endpoint.other_server import OtherServer
from mistral_serve.endpoint.server import OwnServer, list_models
from mistral_serve.errors import SetupError
from mistral_serve.settings import Settings

__all__ = ["Address", "Endpoint", "Unavailable", "connect"]


async def connect(address: Address, settings: Settings) -> Endpoint:
    """Wait until it is up, and find out what it is. Use it in this event loop only, and close it."""
    connection = Connection(address)
    try:
        endpoint = await _meet(connection, settings)
        if address.model not in (None, endpoint.name):
            raise SetupError(f"--model: the endpoint serves {endpoint.name:.200}, not {address.model}")
        return endpoint
    except BaseException as error:
        await connection.close()
        if isinstance(error, Failure):
            raise SetupError(f"--endpoint: {error}") from None
        raise


async def _meet(connection: Connection, settings: Settings) -> Endpoint:
    if connection.address.url.endswith("/infer"):
        return await Deployment.meet(connection, settings)
    match cards := await list_models(connection):
        case [card] if card.mistral_serve:
            return OwnServer(connection, settings, card.mistral_serve)
    return await OtherServer.meet(connection, settings, cards)
