"""What an endpoint is told to serve: the flags that were given, over what it has now, over our defaults.

Entities are plain JSON here. The SDK's classes would read a workload type that they don't know as none, which is a CPU.
"""

from typing import Any

from mistral_serve.errors import SetupError

Entity = dict[str, Any]

# An entity has either a workload size or these.
RANGES = ("min_replicas", "max_replicas", "min_provisioned_concurrency", "max_provisioned_concurrency")
COMPUTE = ("workload_type", "workload_size", "scale_to_zero_enabled", "burst_scaling_enabled", *RANGES)
SURROUNDINGS = ("environment_vars", "instance_profile_arn")


def predecessor(endpoint: str, serving: list[Entity], model: str, *, replace: bool) -> Entity:
    """Of what an endpoint serves, the entity whose place the model takes. Empty if there is none."""
    same = [entity for entity in serving if entity.get("entity_name", "").lower() == model]
    if not replace and (len(serving) > 1 or same != serving):
        raise SetupError(
            f"the endpoint {endpoint} serves {' and '.join(map(describe, serving))}. "
            f"Add --replace to serve only {model} there, or name another with --endpoint."
        )
    return next(iter(same + serving), {})


def successor(old: Entity, given: Entity, *, on_azure: bool) -> Entity:
    same_model = old.get("entity_name", "").lower() == given["entity_name"]
    if same_model or "GPU" in old.get("workload_type", ""):
        kept = {name: old[name] for name in (*COMPUTE, *SURROUNDINGS) if name in old}
    else:
        # Only Azure offers an A100. On AWS and GCP, GPU_MEDIUM is the one card of 24 GB.
        card = "GPU_LARGE" if on_azure else "GPU_MEDIUM"
        kept = {"workload_type": card, "workload_size": "Small", "scale_to_zero_enabled": True}
        kept |= {name: old[name] for name in SURROUNDINGS if name in old}
    # Callers may address an entity by its name. One that Databricks made up ends in the old version, and is made anew.
    if same_model and not old.get("name", "").endswith(f"-{old.get('entity_version')}"):
        kept["name"] = old.get("name")

    changes = given.get("environment_vars", {})
    # Each of MLflow's workers would load the model, and one is enough: the requests of its threads share batches.
    variables = {"MLFLOW_MODELS_WORKERS": "1"} | kept.get("environment_vars", {}) | changes
    variables = {name: value for name, value in variables.items() if changes.get(name) != ""}
    entity = kept | given | {"environment_vars": variables}
    if "workload_size" in entity:
        entity = {name: value for name, value in entity.items() if name not in RANGES}
    return entity


def describe(entity: Entity) -> str:
    name = entity.get("entity_name") or entity.get("name", "another model")
    return f"{name} version {entity['entity_version']}" if "entity_version" in entity else name
