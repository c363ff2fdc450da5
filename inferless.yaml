# `inferless deploy` adds a model_import_id here. It names your deployment, so don't commit it.
version: 2.0.0
name: mistral-small-3-1
import_source: LOCAL
source_framework_type: PYTORCH
