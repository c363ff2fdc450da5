"""Put a registered model behind a Databricks serving endpoint."""

import logging
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

from databricks.sdk import WorkspaceClient
from databricks.sdk.errors import NotFound, OperationFailed
from databricks.sdk.service import serving

from mistral_serve import __version__
from mistral_serve.entrypoints.mlflow.entities import Entity, describe, predecessor, successor
from mistral_serve.errors import SetupError

log = logging.getLogger(__name__)

CLIENT = """\
# From Python:
from databricks.sdk import WorkspaceClient
from databricks.sdk.config import Config

# By default the SDK gives up on a query after 60 s.
endpoints = WorkspaceClient(config=Config(http_timeout_seconds=600)).serving_endpoints

"""

TABLE_CALLS = """\
row = {{"messages": [{{"role": "user", "content": "What is the capital of France?"}}], "max_tokens": 20}}
reply = endpoints.query("{endpoint}", dataframe_records=[row])
print(reply.predictions[0])

-- From SQL:
SELECT ai_query(
  '{endpoint}',
  request => named_struct(
    'messages', array(named_struct('role', 'user', 'content', 'What is the capital of France?')),
    'max_tokens', 20
  ),
  returnType => 'STRING'
);"""

CHAT_CALLS = """\
from databricks.sdk.service.serving import ChatMessage, ChatMessageRole

question = ChatMessage(role=ChatMessageRole.USER, content="What is the capital of France?")
reply = endpoints.query("{endpoint}", messages=[question], max_tokens=20)
print(reply.choices[0].message.content)

-- From SQL:
SELECT ai_query('{endpoint}', 'What is the capital of France?', modelParameters => named_struct('max_tokens', 20));"""


def deploy(endpoint: str, given: Entity, timeout: timedelta, *, replace: bool = False) -> str:
    """Create or update the endpoint, wait until it is ready, and return the calls that query it."""
    try:
        workspace = WorkspaceClient(product="mistral-serve", product_version=__version__)
    except ValueError as error:
        raise SetupError(f"no Databricks login; set DATABRICKS_HOST and DATABRICKS_TOKEN ({error})") from error
    try:
        _create_or_update(workspace, endpoint, given, replace)
        ready = _wait(workspace.serving_endpoints, endpoint, timeout)
    except OSError as error:  # the SDK's errors, and those of its connections
        raise SetupError(f"the call to Databricks at {workspace.config.host} failed: {error}") from error
    log.info("Ready: %s/serving-endpoints/%s/invocations", workspace.config.host, endpoint)
    return CLIENT + (CHAT_CALLS if ready.task == "llm/v1/chat" else TABLE_CALLS).format(endpoint=endpoint)


def _create_or_update(workspace: WorkspaceClient, endpoint: str, given: Entity, replace: bool) -> None:
    config = _present_config(workspace, endpoint)
    old = predecessor(endpoint, (config or {}).get("served_entities", []), given["entity_name"], replace=replace)
    new = successor(old, given, on_azure=workspace.config.is_azure)
    entity = serving.ServedEntityInput.from_dict(new)
    if new.get("workload_type"):  # in place of a member of the SDK's enum, which lags behind what Databricks offers
        entity.workload_type = SimpleNamespace(value=new["workload_type"])

    api, news = workspace.serving_endpoints, f"{describe(new)}, on {new.get('workload_type', 'CPU')}"
    if config is None:
        log.info("Creating the endpoint %s with %s", endpoint, news)
        api.create(endpoint, config=serving.EndpointCoreConfigInput(name=endpoint, served_entities=[entity]))
    else:
        log.info("Updating the endpoint %s to %s", endpoint, news)
        # Tags, permissions and the gateway lie outside of what this call replaces. Old inference tables do not.
        tables = config.get("auto_capture_config")
        capture = serving.AutoCaptureConfigInput.from_dict(tables) if tables else None
        api.update_config(endpoint, served_entities=[entity], auto_capture_config=capture)


def _present_config(workspace: WorkspaceClient, endpoint: str) -> dict[str, Any] | None:
    """As plain JSON, and None if there is no such endpoint. One that never came up has only a pending config."""
    workspace_id = workspace.config.workspace_id
    headers = {"X-Databricks-Workspace-Id": workspace_id} if workspace_id else {}
    try:
        found = workspace.api_client.do("GET", f"/api/2.0/serving-endpoints/{endpoint}", headers=headers)
    except NotFound:
        return None
    configs = (found.get(key) or {} for key in ("config", "pending_config"))
    return next((config for config in configs if config.get("served_entities")), {})


def _wait(api: serving.ServingEndpointsAPI, endpoint: str, timeout: timedelta) -> serving.ServingEndpointDetailed:
    news = ""

    def report(poll: serving.ServingEndpointDetailed) -> None:
        nonlocal news
        latest = _status(poll)
        if latest != news:
            log.info("%s: %s", endpoint, latest)
        news = latest

    try:
        final = api.wait_get_serving_endpoint_not_updating(endpoint, timeout, report)
        if final.state.ready == serving.EndpointStateReady.READY:
            return final
        news = _status(final)
    except OperationFailed:
        pass
    except TimeoutError:
        raise SetupError(f"stopped waiting for {endpoint} ({news}); Databricks carries on, see Serving there") from None
    raise SetupError(f"{endpoint} did not come up: {news}. Its build and service logs are under Serving in Databricks.")


def _status(poll: serving.ServingEndpointDetailed) -> str:
    config = poll.pending_config or poll.config
    entities = (config and config.served_entities) or []
    messages = [entity.state.deployment_state_message for entity in entities if entity.state]
    update = poll.state.config_update
    return "; ".join(filter(None, messages)) or (update.value if update else "waiting")
