# Run Inferless's CLI in the copy that `mistral-serve deploy --copy-to FOLDER` writes: it uploads its folder whole.
version: 2.0.0
name: mistral-small-3-1
import_source: LOCAL
source_framework_type: PYTORCH
